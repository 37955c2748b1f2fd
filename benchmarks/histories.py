"""Apps that speculate, reuse their cache and slide their context: healthy ones, and each with one fault."""

import argparse
import itertools
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from graph_split import export
from parity import check_dump
from qnn_runner import open_bundle
from tests.support.foreign import with_quantized_edges
from tests.support.histories import FAULTS, play
from tests.support.models import make_checkpoint, some_ids


def judged(bundle, checkpoint, seed, fault, scratch):
    history = play(bundle, checkpoint, seed, fault=fault)
    report = check_dump(open_bundle(bundle, model=checkpoint, verify=False), history.write(scratch / "dump"))
    shutil.rmtree(scratch / "dump")
    return history, report


def score(history, report):
    truth, findings = history.truth, report.findings
    if truth is None:
        return {"healthy": True, "match": report.verdict == "match", "accused": bool(findings)}
    confirmed = {finding.cause for finding in findings if finding.confirmed}
    places = [(finding.origin, finding.step, finding.shard) for finding in findings]
    return {
        "faulty": True,
        "placed": places[:1] == [("host", truth.step, truth.shard)],
        "named": bool(confirmed & truth.causes),
        "wrongly confirmed": bool(confirmed - truth.causes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--healthy", type=int, default=200)
    parser.add_argument("--each-fault", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, total = Path(name), Counter()
        checkpoint = make_checkpoint(scratch / "model")
        plain = export(checkpoint, scratch / "float", shards=2, chunk=8, context=48)
        bundles = [plain, with_quantized_edges(plain, checkpoint, scratch / "quantized", some_ids(40))]
        faults = [None] * arguments.healthy + [fault for fault in FAULTS for _ in range(arguments.each_fault)]
        for seed, fault in zip(itertools.count(arguments.seed), faults):
            history, report = judged(bundles[seed % 2], checkpoint, seed, fault, scratch)
            result = score(history, report)
            total.update({key: int(value) for key, value in result.items()})
            if not (result.get("match") or result.get("placed")) or result.get("wrongly confirmed"):
                said = [(each.cause, each.confirmed, each.place) for each in report.findings] or report.coverage.gaps
                print(f"seed {seed}, {fault}, {history.behaviours}, {history.truth}: {said}", flush=True)
        print(dict(total))


if __name__ == "__main__":
    main()
