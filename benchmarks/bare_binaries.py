"""SmolLM2 in 8 and 4 bits, plain and rotated, judged as bare binaries: healthy, and with one gross weight fault.

    python -m benchmarks.bare_binaries FOLDER w4a16-rotated --healthy 5 --faults 10

FOLDER keeps the exports for the next run. The graphs run on ONNX Runtime with their source hidden from the diagnosis,
or with --htp as real binaries on the emulator. A fault is planted in the quantized graph.
"""

import argparse
import shutil
import time
from collections import Counter
from pathlib import Path

import numpy as np
import transformers

from benchmarks.faults import SMOL
from benchmarks.recipes import is_placed
from context_bins import compile_bundle
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from parity import check_dump, check_run
from qnn_runner import HtpBackend, open_bundle
from tests.support import foreign, graph_faults, recipes
from tests.support.host import App, load_part

SHAPE = {"chunk": 64, "context": 96}
KINDS = ("w8a16", "w4a16", "w8a16-rotated", "w4a16-rotated", "w4a16-gptq")
LAYERS, TOKENS = 30, 60


def exported(folder, kind):
    precision, _, recipe = kind.partition("-")
    if (folder / kind / "bundle/bundle.json").exists():
        return folder / kind / "bundle"
    if recipe != "rotated":
        return export(
            SMOL, folder / kind / "bundle", precision=precision, recipe="rotated-gptq" if recipe else "nearest", **SHAPE
        )
    model = recipes.Model(find_checkpoint(SMOL).folder)
    recipes.r1(model)
    recipes.r2(model)
    return recipes.export_changed(model, folder / kind, precision, **SHAPE)


def prompt(seed):
    """A piece of the held-out text, in the chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(find_checkpoint(SMOL).folder)
    words = Path(__file__).with_name("held_out.txt").read_text().split()
    start = np.random.default_rng(seed).integers(len(words) - TOKENS)
    return tokenizer("<|im_start|>user\n" + " ".join(words[start : start + TOKENS]))["input_ids"][:TOKENS]


def damaged(bundle, out, fault, seed):
    layer, matrix, how = fault
    name = f"model.layers.{layer}.{matrix}.weight"

    def edit(model):
        held = {t.name.removeprefix(name): t for t in model.graph.initializer if t.name.startswith(name)}
        if held:
            codes = graph_faults.value_of(held["_quantized"]).astype(np.float32)
            weight = (codes * graph_faults.value_of(held["_scale"])).T
            weight = recipes.DAMAGE[how](weight, np.random.default_rng(seed)).T
            top = 7 if np.abs(codes).max() <= 8 else 127
            if how == "transposed":
                scale = np.abs(weight).max(axis=0) / top
            else:  # the codes stay on their grid
                scale = recipes.DAMAGE[how](graph_faults.value_of(held["_scale"]), np.random.default_rng(seed))
            graph_faults.set_value(held["_scale"], scale := np.maximum(scale, 1e-9))
            graph_faults.set_value(held["_quantized"], np.rint(weight / scale).astype(np.int8))
        return bool(held)

    return graph_faults.edited_copy(bundle, out, edit)


def judged(bundle, seed, scratch, on_htp):
    if on_htp:
        bare = foreign.bare_binaries(
            compile_bundle(open_bundle(bundle, verify=False), scratch / "bins"), scratch / "bare"
        )
        with HtpBackend() as backend:
            return check_run(open_bundle(bare, model=SMOL), backend, prompt(seed), 1, max_kl=np.inf)
    app = App(bundle, find_checkpoint(SMOL).folder, blocked=-1e9)
    app.parts = lambda role, parts=app.parts: parts(role) if role == "PromptProcessor" else []
    app.generate(prompt(seed), 1)
    bare = recipes.without_source(open_bundle(bundle, model=SMOL, verify=False))
    return check_dump(bare, app.write(scratch / "dump"), max_kl=np.inf)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--healthy", type=int, default=5)
    parser.add_argument("--faults", type=int, default=10, help="all on the last healthy run's prompt")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--fault", help="this one first, such as 12,self_attn.o_proj,transposed")
    parser.add_argument("--htp", action="store_true")
    arguments = parser.parse_args()
    bundle, scratch, total = (
        exported(arguments.folder, arguments.kind),
        arguments.folder / arguments.kind / "trial",
        Counter(),
    )
    for seed in range(arguments.seed, arguments.seed + max(arguments.healthy, 1)):
        shutil.rmtree(scratch, ignore_errors=True)
        start, healthy = time.monotonic(), judged(bundle, seed, scratch, arguments.htp)
        total.update({"healthy": 1, "accused": int(healthy.verdict == "diverged"), healthy.verdict: 1})
        said = [(each.message, each.evidence) for each in healthy.findings] or healthy.coverage.gaps
        print(f"seed {seed}: {healthy.verdict}, KL {healthy.logits.kl:.3g}, {healthy.coverage.scope}, {said}", end=" ")
        print(f"{time.monotonic() - start:.0f} s", flush=True)
    faults = [recipes.draw_fault(np.random.default_rng([seed, number]), LAYERS) for number in range(arguments.faults)]
    if arguments.fault:
        layer, matrix, how = arguments.fault.split(",")
        faults.insert(0, (int(layer), matrix, how))
    for fault in faults:
        shutil.rmtree(scratch, ignore_errors=True)
        load_part.cache_clear()
        start, report = (
            time.monotonic(),
            judged(damaged(bundle, scratch / "b", fault, seed), seed, scratch, arguments.htp),
        )
        matters, placed = report.logits.kl >= 1.5 * healthy.logits.kl, is_placed(report.findings, fault[0])
        total.update(
            {
                "faults": 1,
                "that matter": int(matters),
                "of those placed": int(matters and placed),
                "placed": int(placed),
            }
        )
        said = [(each.cause, each.confirmed, each.layers, each.module) for each in report.findings]
        print(
            f"{fault}: KL {report.logits.kl:.3g}, placed {placed}, {said} {time.monotonic() - start:.0f} s", flush=True
        )
    shutil.rmtree(scratch, ignore_errors=True)
    print(dict(total))


if __name__ == "__main__":
    main()
