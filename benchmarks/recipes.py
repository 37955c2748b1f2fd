"""A tiny model after changes that leave its logits alone: healthy, and with one gross fault in a matrix."""

import argparse
import itertools
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from parity import check_dump
from qnn_runner import open_bundle
from tests.support import recipes
from tests.support.host import App
from tests.support.models import make_checkpoint, some_ids

COMBINATIONS = [
    *([name] for name in recipes.CHANGES),
    ["r1", "r2", "r3"],
    ["random_r1", "random_r2", "scalars"],
    ["r1", "r2", "smoothing"],
    ["random_r2", "smoothing", "r3"],
]


def reports(checkpoint, changes, precision, fault, seed, scratch):
    model = recipes.Model(checkpoint, seed)
    for name in changes:
        recipes.CHANGES[name](model)
    if fault:
        recipes.damage(model, *fault)
    folder = recipes.export_changed(model, scratch / "trial", precision, shards=2, chunk=16, context=48)
    app = App(folder, checkpoint)
    app.generate(some_ids(26, seed), 4)
    dump, bundle = app.write(scratch / "trial/dump"), open_bundle(folder, model=checkpoint)
    yield "source", check_dump(bundle, dump)
    yield "bare", check_dump(recipes.without_source(bundle), dump)
    shutil.rmtree(scratch / "trial")


def is_placed(findings, layer):
    first, last = (findings[0].layers if findings else None) or (-1, -1)
    return first <= layer <= last <= first + 1


def score(report, fault):
    findings = [finding for finding in report.findings if finding.origin != "quantization"]
    if fault is None:
        return {"healthy": True, "accused": bool(findings), "cleared": report.verdict in ("match", "degraded")}
    name = f"layers.{fault[0]}.{fault[1]}"
    confirmed = [finding for finding in findings if finding.confirmed]
    is_named = [finding.cause == "weights-differ" and name in (finding.module or "") for finding in confirmed]
    return {"faulty": True, "placed": is_placed(findings, fault[0]), "named": any(is_named), "wrong": not all(is_named)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precisions", nargs="+", choices=["float", "w8a16", "w4a16"])
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--faults", type=int, default=2, help="for each combination")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, seeds = Path(name), itertools.count(arguments.seed)
        checkpoint = make_checkpoint(scratch / "model", seed=arguments.seed)
        for precision in arguments.precisions:
            totals = {"source": Counter(), "bare": Counter()}
            for changes, number in itertools.product(COMBINATIONS, range(arguments.faults + 1)):
                seed = next(seeds)
                fault = recipes.draw_fault(np.random.default_rng(seed), 4) if number else None
                for way, report in reports(checkpoint, changes, precision, fault, seed, scratch):
                    result = score(report, fault)
                    totals[way].update({key: int(value) for key, value in result.items()})
                    if not (result.get("cleared") or result.get("placed")) or result.get("wrong"):
                        said = [(each.cause, each.confirmed, each.layers, each.module) for each in report.findings]
                        print(
                            f"seed {seed}, {changes}, {precision}, {way}, {fault}: {report.verdict} {said}", flush=True
                        )
            print(precision, {way: dict(total) for way, total in totals.items()}, flush=True)


if __name__ == "__main__":
    main()
