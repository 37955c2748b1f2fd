"""A tiny model of every causal LM type in transformers: as a reference, exported, and with a damaged matrix."""

import argparse
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

from tests.support.every_type import TYPES, NoTinyModel, try_type


def result_of(model_type, seed):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            outcome = try_type(model_type, Path(scratch), seed)
        except NoTinyModel as error:
            return "no tiny model", str(error)
        except Exception:
            return "FAILED", traceback.format_exc(limit=-3)[-1500:]
    if outcome.for_export is None:
        return "export only" if outcome.as_reference else "exported", ""
    return ("refused", outcome.as_reference) if outcome.as_reference else ("reference only", outcome.for_export)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=TYPES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    by_result = defaultdict(list)
    for model_type in arguments.types:
        result, words = result_of(model_type, arguments.seed)
        by_result[result].append(model_type)
        print(f"{model_type}: {result}. {words}", flush=True)
    for result, types in by_result.items():
        print(f"\n{result}, {len(types)}: {' '.join(types)}")
    raise SystemExit("FAILED" in by_result)


if __name__ == "__main__":
    main()
