"""The results as the tables of docs/figures.md."""

import itertools
import math
from collections import defaultdict

from benchmarks.contests.subjects import REAL

ADDED_KL = (-math.inf, 0.005, 0.02, 0.1, 0.5, math.inf)
COLUMNS = ["Planted", "Detected", "Named alone", "In a tie of two", "In a wider tie", "Wrongly confirmed"]


def show(results):
    faulty = [each for each in results if each["fault"]]
    _head("Model", "Quantizer", "Evidence", *COLUMNS)
    for labels, runs in _grouped(filter(_matters, faulty), "model", "quantizer", "evidence"):
        _line(*labels, *_counts(runs))

    _head("KL that the fault adds", "Evidence", *COLUMNS)
    for (evidence,), runs in _grouped(faulty, "evidence"):
        for low, high in itertools.pairwise(ADDED_KL):
            _line(f"{low} to {high}", evidence, *_counts([each for each in runs if low <= _added(each) < high]))

    _head("Model", "Quantizer", "Runs", "With a fault", "Inconclusive", "Largest lead")
    healthy = [
        each | {"family": each["model"] if each["model"] in REAL else "tiny"} for each in results if not each["fault"]
    ]
    for labels, runs in [*_grouped(healthy, "family", "quantizer"), (("all", ""), healthy)]:
        verdicts = [each["verdict"] for each in runs]
        lead = max((each["lead"] or 0 for each in runs), default=0)
        _line(*labels, len(runs), verdicts.count("diverged"), verdicts.count("inconclusive"), f"{lead:.1f}")


def _added(run):
    return run["kl"] - run["healthy_kl"]


def _matters(run):
    return _added(run) >= (0.02 if run["quantizer"] == "w8a16" else run["healthy_kl"])


def _counts(runs):
    """Only the first finding counts as the answer."""
    answers = [(run["fault"], run["findings"][0]["causes"]) for run in runs if run["findings"]]
    ties = [len(causes) for fault, causes in answers if fault in causes]
    wrong = sum(any(each["confirmed"] and each["causes"] != [run["fault"]] for each in run["findings"]) for run in runs)
    return len(runs), len(answers), ties.count(1), ties.count(2), sum(size > 2 for size in ties), wrong


def _grouped(runs, *keys):
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return sorted(groups.items())


def _head(*titles):
    print()
    _line(*titles)
    _line(*["---"] * len(titles))


def _line(*cells):
    print(f"| {' | '.join(map(str, cells))} |")
