"""The time to an answer: `parity` as a whole process with an empty cache, beside an earlier commit and its limit.

The limit is the work that no check can do without, one part after the other: the imports, the shards' own run and one
forward pass of the model. `7b` needs 42 GB of disk in the folder for temporary files.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import seven_billion
from benchmarks.processes import measured
from context_bins.model.checkpoint import find_checkpoint
from context_bins.system.limits import check_space
from graph_split import export
from parity.reference.forward import FreeRun
from parity.reference.opening import open_reference
from qnn_runner import OrtBackend, Scheduler, open_bundle
from qnn_runner.dump_reader import read_dump
from qnn_runner.host_code.qnn_dump import DumpFile
from tests.support.exporters import by_optimum
from tests.support.foreign import legacy_bundle
from tests.support.host import App
from tests.support.models import make_checkpoint, some_ids
from tests.support.published import as_a_repository

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
IDS = np.random.default_rng(0).integers(100, 30000, size=1600).tolist()
IMPORTS = "import onnxruntime, onnx, torch; from transformers import LlamaForCausalLM; import os; os._exit(0)"


@dataclass(frozen=True)
class Work:
    bundle: Path
    flags: tuple
    prompt: list[int]
    later: list[int]  # as many tokens as are fed after the prompt
    model: Path | None = None
    dump: Path | None = None
    status: int | None = 0
    earlier_flags: tuple | None = None
    also_compare: bool = False  # the bundle with itself


def run_of(bundle, prompt, generated, *flags, status=0):
    flags = ("--ids", ",".join(map(str, IDS[:prompt])), "-n", generated, *flags)
    return Work(bundle, flags, IDS[:prompt], IDS[prompt : prompt + generated - 1], status=status)


def short(scratch):
    return run_of(export(SMOLLM2, scratch / "bundle"), 128, 32)


def long(scratch):
    return run_of(export(SMOLLM2, scratch / "bundle", context=2048), 1280, 320)


def dump(scratch):
    """90 steps with 516 inputs a call."""
    shape = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32, "hidden_size": 128}
    model = make_checkpoint(scratch / "model", **shape)
    bundle = legacy_bundle(model, scratch / "bundle", shards=4, context=256)
    app = App(bundle, model, cache_right=True)
    app.generate(some_ids(20), 90)
    folder = app.write(scratch / "dump")
    return Work(bundle, ("--model", model, "--dump", folder), some_ids(20), some_ids(89), model, folder)


def dump_file(scratch):
    """The same in one file. An earlier commit gets the folder."""
    work = dump(scratch)
    with (scratch / "run.qnndump").open("wb") as file:
        writer = DumpFile(file)
        for call in read_dump(work.dump, open_bundle(work.bundle, model=work.model)).trace:
            for side, tensors in (("in", call.inputs), ("out", call.outputs)):
                for name in tensors:
                    writer.append(call.step, call.graph.shard, side, name, tensors[name])
        in_files = sum(path.stat().st_size for path in work.dump.rglob("*.raw"))
        print(f"dump-file: {file.tell() / 1e6:.0f} MB, and the folder's files have {in_files / 1e6:.0f} MB")
    flags = ("--model", work.model, "--dump", scratch / "run.qnndump")
    return replace(work, flags=flags, dump=scratch / "run.qnndump", earlier_flags=work.flags)


def one_file(variant, scratch):
    """As optimum exports it, and as ONNX Runtime quantizes that. It needs `make interop-exporters`."""
    model = find_checkpoint(SMOLLM2).folder
    folder = as_a_repository(by_optimum(model, scratch / "export"), scratch / "bundle", [variant])
    return replace(run_of(folder / "onnx", 32, 8, "--model", model, "--max-kl", 99), model=model)


def quantized(model, scratch):
    return run_of(export(model, scratch / "bundle", precision="w4a16"), 32, 8, "--max-kl", 99, status=None)


def large_vocabulary(scratch):
    model = make_checkpoint(scratch / "model", vocab_size=150_000, max_position_embeddings=4096)
    ids = some_ids(3900)
    flags = ("--ids", ",".join(map(str, ids)), "-n", 4)
    return Work(export(model, scratch / "bundle", context=4096), flags, ids, [], also_compare=True)


def seven_b(scratch):
    """With one damaged matrix."""
    check_space(scratch, 42_000_000_000)
    seven_billion.random_llama_7b(scratch / "model")
    bundle = export(scratch / "model", scratch / "bundle", shards=4)
    seven_billion.plant_noise(bundle, seven_billion.FAULTY)
    return run_of(bundle, 32, 16, "--no-verify", status=1)


WORKS = {"short": short, "long": long, "dump": dump, "dump-file": dump_file, "vocabulary": large_vocabulary}
WORKS |= {variant: partial(one_file, variant) for variant in ("fp32", "q4")}
WORKS |= {"w4a16": partial(quantized, SMOLLM2), "granite": partial(quantized, GRANITE), "7b": seven_b}


def seconds(action, *arguments):
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def run_the_shards(work, bundle):
    """For a dump, reading each file once takes the place of that."""
    if work.dump:
        subprocess.run(["find", work.dump, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL)
        return
    with OrtBackend() as backend:
        for _ in Scheduler(bundle, backend).replay(work.prompt, work.later):
            pass


def limit(work):
    bundle = open_bundle(work.bundle, model=work.model, verify=False)
    reference = open_reference(bundle)
    return {
        "imports": seconds(subprocess.check_call, [sys.executable, "-c", IMPORTS]),
        "shards": seconds(run_the_shards, work, bundle),
        "forward": seconds(FreeRun(reference).logits, work.prompt + work.later),
    }


def source_at(commit, folder):
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=subprocess.check_output(["git", "archive", commit]), check=True)
    return folder


def race(name, scratch, commit, rounds):
    work, trees = WORKS[name](scratch), {commit: source_at(commit, scratch / "earlier"), "now": None}
    results = {label: [] for label in trees}
    for _ in range(rounds):
        for label, tree in trees.items():
            out = scratch / f"report-{label}"
            flags = work.earlier_flags if tree and work.earlier_flags else work.flags
            results[label].append(measured("parity", work.bundle, *flags, "-o", out, status=work.status, tree=tree))
    for label, measures in results.items():
        times, peaks = zip(*measures, strict=True)
        report = json.loads((scratch / f"report-{label}" / "report.json").read_text())
        found = [(each["module"], each["cause"], each["confirmed"]) for each in report["findings"]]
        cost = f"{statistics.median(times):.1f} s, {max(peaks) / 1e3:.1f} GB"
        print(f"{name}, {label}: {cost}", report["verdict"], *found)
    ratio = statistics.median(then[0] / now[0] for then, now in zip(*results.values(), strict=True))
    least, now = limit(work), statistics.median(time for time, _ in results["now"])
    parts = ", ".join(f"{part} {time:.1f} s" for part, time in least.items())
    print(
        f"{name}: {ratio:.2f} times as fast, and {now / sum(least.values()):.2f} times the limit: {parts}", flush=True
    )
    if work.also_compare:
        time, peak = measured("compare", work.bundle, work.bundle, *work.flags)
        print(f"{name}, compare: {time:.1f} s, {peak / 1e3:.1f} GB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=["short", "long", "dump-file", "w4a16"], help=", ".join(WORKS))
    parser.add_argument("--against", default="5650d4f", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.works:
        with tempfile.TemporaryDirectory() as folder:
            race(name, Path(folder), arguments.against, arguments.rounds)
