"""SmolLM2-135M in float32 on two threads: us beside our rivals, interleaved in one run."""

import math
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.rivals import Genai, PlainRead, Transformers
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from qnn_runner import OrtBackend, QuickOrtBackend, Scheduler, open_bundle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS, CONTEXT, ROUNDS = 2, 1024, 5
IDS = np.random.default_rng(0).integers(100, 40000, size=1280).tolist()


class Timed:
    in_graphs = 0.0

    def run(self, calls):
        started = time.perf_counter()
        super().run(calls)
        self.in_graphs += time.perf_counter() - started


class TimedQuick(Timed, QuickOrtBackend):
    pass


class TimedPlain(Timed, OrtBackend):
    pass


class Ours:
    """`Scheduler.generate`, as `run` calls it."""

    def __init__(self, folder, backend):
        self._scheduler = Scheduler(open_bundle(folder), backend(THREADS))
        self.scheduler_shares = []

    def prompt(self, ids):
        self._scheduler.rewind()
        list(self._scheduler.generate(ids, 1))

    def decode(self, ids):
        self._scheduler.rewind()
        self._scheduler.backend.in_graphs = 0.0
        total = seconds(lambda token: list(self._scheduler.generate([token], len(ids))), ids[0])
        self.scheduler_shares.append(1 - self._scheduler.backend.in_graphs / total)


def seconds(work, ids):
    started = time.perf_counter()
    work(ids)
    return time.perf_counter() - started


def race(runners):
    """Tokens a second in each round, by test and runner. A short first round loads everything."""
    rates = defaultdict(list)
    for round in range(ROUNDS + 1):
        for test, ids in (("prompt", IDS[:512]), ("decode", IDS[: 128 if round else 4])):
            for name, runner in runners.items():
                if work := getattr(runner, test):
                    time.sleep(0.2)  # for the last runner's threads to stop spinning
                    rates[test, name].append(len(ids) / seconds(work, ids))
    return {key: np.array(values[1:]) for key, values in rates.items()}


def show_race(rates):
    for (test, name), values in rates.items():
        rivals = ("onnxruntime-genai", "transformers") if name.startswith("qnn-runner") else ()
        ratios = "".join(f", {np.median(values / rates[test, rival]):.2f}x {rival}" for rival in rivals)
        label = "pp512" if test == "prompt" else "tg128"
        print(f"{label} {name}: {values.mean():.1f} +- {values.std(ddof=1):.1f} tokens/s{ratios}", flush=True)


def against_rivals(scratch):
    checkpoint = find_checkpoint(MODEL)
    bundle = export(MODEL, scratch / "one", context=CONTEXT)
    ours = {"qnn-runner": Ours(bundle, TimedQuick), "qnn-runner's OrtBackend": Ours(bundle, TimedPlain)}
    rivals = {
        "onnxruntime-genai": Genai(checkpoint.folder, scratch / "genai", THREADS, CONTEXT),
        "transformers": Transformers(checkpoint.folder, THREADS),
        "a plain read": PlainRead(sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names), THREADS),
    }
    show_race(race(ours | rivals))
    print(f"the scheduler's own work: {statistics.median(ours['qnn-runner'].scheduler_shares):.1%} of a token's time")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        against_rivals(Path(folder))
