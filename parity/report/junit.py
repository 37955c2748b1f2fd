"""A report as JUnit XML, for a CI system: a test case for each shard, and one for the whole run."""

from collections.abc import Sequence
from xml.etree import ElementTree

from context_bins.findings import Finding
from context_bins.system.text import spelled_out
from parity.report.data import Report


def junit_xml(report: Report) -> str:
    suite = ElementTree.Element("testsuite", name="qnn-runner parity")
    numbers = [shard.shard for shard in report.shards]
    for number in numbers:
        case = _case(suite, f"shard {number}", [each for each in report.findings if each.shard == number])
        if not len(case) and number not in report.coverage.shards:
            ElementTree.SubElement(case, "skipped", message="Its result was not compared.")
    whole = _case(suite, "whole run", [each for each in report.findings if each.shard not in numbers])
    if report.verdict == "inconclusive":
        gaps = " ".join(f"{gap.message} {gap.fix}" for gap in report.coverage.gaps)
        ElementTree.SubElement(whole, "failure", type="inconclusive", message=spelled_out(gaps))
    ElementTree.SubElement(whole, "system-out").text = f"{report.verdict}: {report.coverage.scope}"
    counts = {
        "tests": len(suite),
        "failures": len(suite.findall("*/failure")),
        "skipped": len(suite.findall("*/skipped")),
    }
    suite.attrib |= {key: str(count) for key, count in counts.items()}
    root = ElementTree.Element("testsuites")
    root.append(suite)
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def _case(suite: ElementTree.Element, name: str, findings: Sequence[Finding]) -> ElementTree.Element:
    case = ElementTree.SubElement(suite, "testcase", classname="parity", name=name)
    if findings:
        first = findings[0]
        failure = ElementTree.SubElement(
            case, "failure", type=first.cause or "unknown", message=spelled_out(first.message)
        )
        lines = (line for each in findings for line in (each.message, each.place, each.fix, *each.evidence))
        failure.text = spelled_out("\n".join(filter(None, lines)))
    return case
