"""Export time, decoding against transformers, and the scheduler's share, all in one run."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from context_bins.checkpoint import find_checkpoint
from qnn_runner import OrtBackend, Scheduler, open_bundle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS, TOKENS, ROUNDS = 2, 64, 3
PROMPT = list(range(100, 116))


class TimedBackend(OrtBackend):
    in_graphs = 0.0

    def run(self, calls):
        started = time.perf_counter()
        super().run(calls)
        self.in_graphs += time.perf_counter() - started


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def ours(scheduler):
    """Tokens a second, and the share of the time that is spent outside the graphs."""
    scheduler.rewind()
    tokens = scheduler.generate(PROMPT, TOKENS + 1)
    next(tokens)
    scheduler.backend.in_graphs = 0.0
    total = seconds(lambda: list(tokens))
    return TOKENS / total, 1 - scheduler.backend.in_graphs / total


def theirs(model):
    def generate(count):
        model.generate(torch.tensor([PROMPT]), max_new_tokens=count, min_new_tokens=count, do_sample=False)

    return TOKENS / (seconds(lambda: generate(TOKENS + 1)) - seconds(lambda: generate(1)))


def main():
    folder = find_checkpoint(MODEL).folder
    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as scratch, TimedBackend(THREADS) as backend:
        out = Path(scratch) / "bundle"
        command = [sys.executable, "-m", "qnn_cli", "export", MODEL, "-o", out]
        exporting = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
        scheduler = Scheduler(open_bundle(out), backend)
        rounds = [(*ours(scheduler), theirs(model)) for _ in range(ROUNDS + 1)][1:]
    speed, share, baseline = (statistics.median(column) for column in zip(*rounds, strict=True))
    print(f"export, as a whole process: {exporting:.1f} s")
    print(f"decoding: {speed:.1f} tokens/s, transformers {baseline:.1f}: {speed / baseline:.2f}x")
    print(f"the scheduler's own work: {share:.1%} of a token's time")


if __name__ == "__main__":
    main()
