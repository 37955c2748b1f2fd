"""`bench`, in llama-bench's terms: ppN is a prompt of N tokens, and tgN is N tokens generated from an empty cache."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import psutil

from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import track
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend, Call
from qnn_runner.backends.wrapper import BackendWrapper
from qnn_runner.scheduler import Scheduler


@dataclass(frozen=True)
class Speed:
    """Seconds are for one whole test. The scheduler's are all that is spent outside graph calls."""

    test: str
    tokens_per_second: float
    stddev: float
    shard_seconds: dict[int, float]
    scheduler_seconds: float


@dataclass(frozen=True)
class Timing:
    backend: str
    emulated: bool  # then these times say nothing about a phone
    load_seconds: float | None  # None where graphs take turns in memory, so that loading is in every shard's time
    first_token_seconds: float | None
    peak_memory: int  # bytes on this machine, child processes included, sampled after each test
    results: list[Speed]


class _Stopwatch(BackendWrapper):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.by_shard: dict[int, float] = defaultdict(float)
        self.peak_memory = 0

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            started = time.perf_counter()
            super().run([call])
            self.by_shard[call.graph.shard] += time.perf_counter() - started

    def seconds(self, work: Callable[[], None]) -> float:
        started, process = time.perf_counter(), psutil.Process()
        work()
        took = time.perf_counter() - started
        memory = sum(each.memory_info().rss for each in (process, *process.children()))
        self.peak_memory = max(self.peak_memory, memory)
        return took


def time_bundle(
    bundle: Bundle, backend: Backend, prompt: int = 512, generated: int = 128, repetitions: int = 3
) -> Timing:
    """A length of 0 leaves that test out."""
    if not 0 < max(prompt, generated) <= bundle.context:
        raise QnnRunnerError(f"--pp and --tg must fit the context of {bundle.context}, and not both be 0. Change them.")
    watch = _Stopwatch(backend)
    scheduler = Scheduler(bundle, watch)
    ids = np.random.default_rng(0).integers(bundle.vocabulary, size=bundle.context).tolist()

    def feed(prefilled: int, decoded: int) -> None:
        scheduler.rewind()
        if prefilled:
            scheduler.prefill(ids[:prefilled])
        for token in ids[:decoded]:
            scheduler.decode(token)

    cold, warm = (watch.seconds(scheduler.warm_up) for _ in range(2))
    tests = {f"pp{prompt}": (prompt, 0), f"tg{generated}": (0, generated)}
    results = [
        _speed(name, partial(feed, *sizes), sum(sizes), watch, repetitions)
        for name, sizes in tests.items()
        if any(sizes)
    ]
    first_token = prompt / results[0].tokens_per_second if prompt else None
    load = max(cold - warm, 0) if scheduler.fit is Fit.TOGETHER else None
    return Timing(backend.name, backend.emulated, load, first_token, watch.peak_memory, results)


def _speed(name: str, work: Callable[[], None], tokens: int, watch: _Stopwatch, repetitions: int) -> Speed:
    watch.by_shard.clear()
    seconds = [watch.seconds(work) for _ in track(range(repetitions), name)]
    rates = [tokens / each for each in seconds]
    shards = {shard: each / repetitions for shard, each in watch.by_shard.items()}
    deviation = statistics.stdev(rates) if repetitions > 1 else 0.0
    return Speed(name, statistics.mean(rates), deviation, shards, statistics.mean(seconds) - sum(shards.values()))
