"""Build each case, have it diagnosed, and print the score."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from context_bins import Finding, open_bundle
from parity import check_dump

from .build import build
from .cases import CASES, CONTROLS, Case
from .scoring import Score, score


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    cases = [case for case in CASES + CONTROLS if case.name in arguments.only] if arguments.only else CASES
    print("KL is from transformers. Effect is the KL from the same export and host without the case's change.")
    with tempfile.TemporaryDirectory() as temporary:
        root = (arguments.keep or Path(temporary)).resolve()
        scores = [run(case, root, arguments.build_only) for case in cases]
    if not arguments.build_only:
        print_totals([each for each in scores if each and each.case not in CONTROLS])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reports", description=__doc__)
    names = [case.name for case in CASES + CONTROLS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help="cases, or the control `plain`")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder for the bundles and dumps")
    parser.add_argument("--build-only", action="store_true", help="print the KLs, and diagnose nothing")
    arguments = parser.parse_args()
    if arguments.keep and arguments.keep.exists() and any(arguments.keep.iterdir()):
        parser.error(f"{arguments.keep} is not empty. Give --keep a new folder.")
    return arguments


def run(case: Case, root: Path, build_only: bool) -> Score | None:
    built = build(case, root)
    heading = f"{case.name:27} {case.precision:5} {case.evidence:7} KL {built.kl:<8.2g} effect {built.effect:<8.2g}"
    if build_only:
        print(heading, flush=True)
        return None
    report = check_dump(open_bundle(built.bundle, model=built.checkpoint, verify=False), built.dump)
    result = score(case, report)
    print(f"{heading} {report.verdict}: {describe_score(result)}")
    if case.truth:
        print(f"    truth: {case.truth.origin}, {case.truth.summary} ({case.url})")
    for finding in report.findings:
        print(f"    {describe_finding(finding)}", flush=True)
    return result


def describe_score(result: Score) -> str:
    if result.case.truth:
        words = "placed" if result.placed else "NOT PLACED"
    else:
        words = "FALSE ALARM" if result.diverged else "no alarm"
    return words + (", named" if result.named else "") + (", FALSE CAUSE" if result.false_cause else "")


def describe_finding(finding: Finding) -> str:
    fields = ("cause", "confirmed", "origin", "shard", "layers", "layer", "module")
    return " ".join(f"{field}={getattr(finding, field)}" for field in fields) + f": {finding.message}"


def print_totals(scores: list[Score]) -> None:
    faults = [each for each in scores if each.case.truth]
    groups = {
        "All faults": faults,
        "  tensors": [each for each in faults if each.case.evidence == "tensors"],
        "  logits alone": [each for each in faults if each.case.evidence == "logits"],
        "  quantized": [each for each in faults if each.case.precision != "float"],
        "Healthy twins": [each for each in scores if not each.case.truth],
    }
    columns = ("diverged", "placed", "named", "false_cause")
    print(f"\n{'':15}{'cases':>6}" + "".join(f"{column.replace('_', ' '):>13}" for column in columns))
    for title, group in groups.items():
        counts = (sum(getattr(each, column) for each in group) for column in columns)
        print(f"{title:15}{len(group):6}" + "".join(f"{count:13}" for count in counts))


if __name__ == "__main__":
    main()
