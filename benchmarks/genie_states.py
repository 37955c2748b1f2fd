"""SmolLM2 under the real Genie on the emulator, judged from its saved state alone: healthy, and with each fault."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from context_bins import compile_bundle, open_bundle
from graph_split import export
from parity import check_dump
from tests.support.exporters import with_shuffled_matrix
from tests.support.genie import CONFIG_FAULTS, ask_genie

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
SIZES = {"chunk": 16, "context": 64}


def judge(name, bundle, prompts, scratch, **how):
    ask_genie(bundle, [TURN.format(prompt) for prompt in prompts], 3, scratch / f"state {name}", **how)
    report = check_dump(open_bundle(bundle), scratch / f"state {name}")
    found = [(each.cause, each.confirmed, each.shard, each.layers) for each in report.findings]
    print(f"{name}: {report.verdict} {found}", flush=True)


def compiled(source):
    return compile_bundle(open_bundle(source, verify=False), source.with_name(f"{source.name}-bins"))


def run(precision, prompt, seed, scratch):
    source = export(MODEL, scratch / precision, precision=precision, **SIZES)
    bundle = compiled(source)
    judge("healthy", bundle, [prompt], scratch)
    judge("healthy, two turns", bundle, ["Name a colour.", prompt], scratch)
    for cause, change in CONFIG_FAULTS.items():
        judge(cause, bundle, [prompt], scratch, change=change)
    random = np.random.default_rng(seed)
    matrix = f"layers.{random.integers(29)}.{random.choice(['self_attn.o_proj', 'mlp.up_proj', 'mlp.down_proj'])}"
    judge(f"{matrix} shuffled", compiled(with_shuffled_matrix(source, scratch / "damaged", matrix)), [prompt], scratch)
    if precision == "float":
        overflowing = export(MODEL, scratch / "overflowing", norm="decomposed", **SIZES)
        judge("overflow in layer 3", compiled(overflowing), [prompt], scratch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=["float", "w8a16"])
    parser.add_argument("--prompt", default="What is gravity?")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="to keep the bundles and states in")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        run(arguments.precision, arguments.prompt, arguments.seed, arguments.folder or Path(name))
