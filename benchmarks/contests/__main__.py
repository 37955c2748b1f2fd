"""python -m benchmarks.contests faults|healthy FOLDER MODEL QUANTIZER
python -m benchmarks.contests table FOLDER

FOLDER keeps the bundles and a line of JSON for each run, so that runs can be added at any time.
"""

import argparse
import json
import math
from pathlib import Path

from benchmarks.contests import runs, tables
from benchmarks.contests.subjects import MODELS, QUANTIZERS, remembering, subject_of

PARTS = {"faults": runs.faulty_runs, "healthy": runs.healthy_runs}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=[*PARTS, "table"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", choices=MODELS)
    parser.add_argument("quantizer", nargs="?", choices=QUANTIZERS)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many")
    parser.add_argument("--evidence", nargs="+", choices=runs.EVIDENCE, default=["all logits"])
    parser.add_argument("--faults", nargs="+", choices=runs.FAULTS, default=runs.FAULTS)
    parser.add_argument("--least-kl", type=float, default=-math.inf, help="pass over faults that add less")
    arguments = parser.parse_args()
    results = arguments.folder / "results.jsonl"
    if arguments.part == "table":
        return tables.show([json.loads(line) for line in results.read_text().splitlines()])
    subject = subject_of(arguments.folder, arguments.model, arguments.quantizer)
    with remembering():
        for seed in range(arguments.seed, arguments.seed + arguments.seeds):
            for result in PARTS[arguments.part](subject, seed, arguments):
                line = json.dumps({"model": arguments.model, "quantizer": arguments.quantizer, "seed": seed} | result)
                print(line, flush=True)
                with results.open("a") as file:
                    print(line, file=file)


main()
