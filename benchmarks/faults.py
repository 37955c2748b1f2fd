"""Every cause at seeded places and strengths: detection against strength, pairs of faults, and healthy runs."""

import argparse
import itertools
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import measured
from context_bins.compiling import qnn
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from parity import check_dump, check_run
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from tests.support import faults, graph_faults
from tests.support.host import App, load_part
from tests.support.models import make_checkpoint, some_ids, with_massive_activation

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_PROMPT = [1, 9690, 198, 2683, 359, 253, 5356, 5646, 11173, 3365, 3511, 308, 34519, 28, 7018, 411, 407, 19712]
BANDS = (0, 1, 3, 10, 100, np.inf)
PAIRS = [
    ("rope-theta", "kv-swapped"),
    ("mask-encoding", "weights-differ"),
    ("position-offset", "activation"),
    ("kv-shifted", "rope-pairing in the graph"),
    ("weights-differ", "activation"),
    ("rope-pairing", "mask-alignment"),
]


def planted(subjects, seeds, scratch):
    turns = itertools.cycle(subjects)
    for name in faults.FAULTS:
        for seed, subject in zip(seeds, turns, strict=False):
            if trial := faults.run_trial(name, subject, seed, scratch / "trial"):
                yield name, trial


def overflows(count, scratch):
    """On the real emulator, with an activation of seeded size in a seeded layer."""
    for seed in range(count if qnn.available() else 0):
        random = np.random.default_rng(seed)
        layer, gain = int(random.integers(3)), faults.log_uniform(random, 500, 8000)
        checkpoint = with_massive_activation(make_checkpoint(scratch / f"massive{seed}", seed=seed), layer, gain)
        bundle = open_bundle(export(checkpoint, scratch / "massive", shards=1, chunk=16, context=32, norm="decomposed"))
        with HtpBackend() as backend:
            report = check_run(bundle, backend, some_ids(11), 2)
        strength = max(10 ** ((tap.floor - tap.local) / 20) for tap in report.shards[0].outputs)
        yield (
            "fp16-overflow",
            faults.Trial(faults.Planted("fp16-overflow", "backend", 1, layer + 1), report, strength, 0),
        )


def pairs(subjects, scratch):
    for seed, (names, subject) in enumerate(itertools.product(PAIRS, subjects)):
        random = np.random.default_rng(seed)
        plants = faults.FAULTS | {"weights-differ": partial(faults.weights_differ, least=0.05)}
        both = [plants[name](random, subject) for name in names]
        bundle = faults.faulty_bundle(subject, both, scratch / "pair")
        app = App(bundle, subject.checkpoint, **faults.conventions(random) | both[0].habits | both[1].habits)
        app.generate(list(subject.prompt[:11]), 5)
        findings = check_dump(subject.open(bundle), app.write(scratch / "pair/dump")).findings
        shutil.rmtree(scratch / "pair")
        confirmed, wanted = {each.cause for each in findings if each.confirmed}, {each.cause for each in both}
        if not confirmed >= wanted:
            print(f"missed of {names}: {[(each.cause, each.confirmed, each.place) for each in findings]}")
        yield confirmed >= wanted, bool(confirmed - wanted)


def healthy(subjects, count, scratch):
    """Dumps under random conventions, and every fifth a run of our own, in turn on the emulator and the CPU."""
    for seed, subject in zip(range(count), itertools.cycle(subjects)):
        random = np.random.default_rng(seed)
        prompt = list(subject.prompt[: random.integers(1, len(subject.prompt))])
        if seed % 5 == 0:
            with (
                HtpBackend()
                if seed % 10 and qnn.available() and subject.config["hidden_size"] < 100
                else OrtBackend() as backend
            ):
                yield check_run(subject.open(), backend, prompt, 4)
            continue
        app = App(subject.bundle, subject.checkpoint, sample_seed=[None, seed][seed % 2], **faults.conventions(random))
        app.generate(prompt, 5)
        yield check_dump(subject.open(), app.write(scratch / "healthy"))
        shutil.rmtree(scratch / "healthy")


def row(label, trials):
    counts = (sum(bool(t.report.findings) for t in trials), sum(t.placed for t in trials), sum(t.named for t in trials))
    print(f"| {label} | {len(trials)} | {' | '.join(map(str, counts))} | {sum(t.wrongly_confirmed for t in trials)} |")


def show(results):
    print("| Strength | Planted | Detected | Placed | Named | Wrongly confirmed |\n" + "| --- " * 6 + "|")
    for low, high in itertools.pairwise(BANDS):
        row(f"{low} to {high}", [trial for _, trial in results if low <= min(trial.strength, 1e9) < high])
    clear = [(name, trial) for name, trial in results if trial.strength >= 3]
    row("all from 3", [trial for _, trial in clear])
    for name, trial in results:
        if trial.wrongly_confirmed or (trial.strength >= 3 and not (trial.placed and trial.named)):
            said = [(each.cause, each.confirmed, each.place) for each in trial.report.findings]
            print(f"missed {name} at {trial.strength:.3g}x, step {trial.step}, shard {trial.planted.shard}: {said}")


def process_times(tiny, scratch):
    app = App(tiny.bundle, tiny.checkpoint, **faults.FAULTS["kv-swapped"](np.random.default_rng(0), tiny).habits)
    app.generate(list(tiny.prompt), 8)
    flags = ["-o", scratch / "report", "--no-verify"]
    seconds, _ = measured("parity", tiny.bundle, "--dump", app.write(scratch / "timed"), *flags, status=1)
    print(f"a host fault in a tiny dump, as a whole process: {seconds:.0f} s")
    edit = graph_faults.change_weight("model.layers.20.mlp.down_proj.weight", graph_faults.noise(0.05))
    bundle = graph_faults.edited_copy(export(SMOL, scratch / "smol"), scratch / "faulty", edit)
    print(
        f"a graph fault in SmolLM2 on ort, as a whole process: {measured('parity', bundle, *flags, status=1)[0]:.0f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["tiny", "smollm2", "times"])
    parser.add_argument("--seed", type=int, default=100, help="the first seed")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, tiny = Path(name), arguments.part != "smollm2"
        if tiny:
            models = [make_checkpoint(scratch / kind, kind, num_hidden_layers=8) for kind in ("llama", "llama3")]
            subjects = [
                s
                for model in models
                for s in faults.subjects(model, scratch / f"{model.name}-bundles", some_ids(24)).values()
            ]
        else:
            subjects = list(
                faults.subjects(find_checkpoint(SMOL).folder, scratch, SMOL_PROMPT, quantized=False).values()
            )
        if arguments.part == "times":
            return process_times(subjects[0], scratch)
        seeds = range(arguments.seed, arguments.seed + (16 if tiny else 2))
        show([*planted(subjects, seeds, scratch), *overflows(4 * tiny, scratch)])
        load_part.cache_clear()
        if tiny:
            found, wrong = map(sum, zip(*pairs(subjects[:4], scratch), strict=True))
            print(f"pairs of faults: both confirmed in {found} of {4 * len(PAIRS)}, a wrong cause confirmed in {wrong}")
        count = 100 if tiny else 6
        reports = [report for report in healthy(subjects, count, scratch) if report.verdict != "match"]
        alarms = [report.findings or report.coverage.gaps for report in reports]
        print(f"healthy runs that are no match: {len(alarms)} of {count}", *alarms, sep="\n")


if __name__ == "__main__":
    main()
