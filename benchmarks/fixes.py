"""`fix` on every cause that lies in a bundle, in our layout and a foreign one. The copy is judged on a new prompt."""

import argparse
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from tests.support.mendable import FAULTS, Site

RANKS = ["match", "degraded", "inconclusive", "diverged"]


def outcome(name, layout, seed):
    with tempfile.TemporaryDirectory() as scratch:
        broken = FAULTS[name](Site(layout, Path(scratch), seed))
        fixed = broken.fix(Path(scratch) / "fixed", seed)
        asks_first = any("--restore-weights" in each.reason for each in fixed.unmended)
        if asks_first:
            fixed = broken.fix(Path(scratch) / "fixed", seed, restore_weights=True)
        if not (fixed.changes or fixed.unmended):
            return "too faint to find", ""
        after = broken.verdict(fixed.folder if fixed.changes else None, seed + 1000)
        told = [change.description[:50] for change in fixed.changes]
        told += [f"NOT {each.finding.cause}: {each.finding.message} {each.reason}" for each in fixed.unmended]
        if after == "match":
            return "mended with --restore-weights" if asks_first else "mended", told
        is_worse = RANKS.index(after) > RANKS.index(broken.verdict(None, seed + 1000))
        return "MADE WORSE" if is_worse else "not mended, and says why" if fixed.unmended else f"still {after}", told


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", default=FAULTS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts = Counter()
    for index, name in enumerate(arguments.faults):
        for layout in ("ours", "foreign"):
            try:
                result, told = outcome(name, layout, arguments.seed + index)
            except Exception as error:
                result, told = "FAILED", traceback.format_exception(error)[-4:]
            counts[result] += 1
            print(f"{name}, {layout}: {result}. {told}", flush=True)
    print(dict(counts))
