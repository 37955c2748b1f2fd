"""A table as JUnit XML, for a CI system: a test case for each shard, and one for the whole run."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from context_bins.findings import Finding
from context_bins.results.table import Row, Table
from context_bins.system.text import spelled_out

_WHOLE = "whole run"


def junit_xml(command: str, table: Table, findings: Sequence[Finding]) -> str:
    """The table says which cases fail. The findings give the words."""
    suite, failed = Element("testsuite", name=f"qnn-runner {command}"), table.having("failed")
    for shard in range(1, table.shard_count + 1):
        case = SubElement(suite, "testcase", classname=command, name=f"shard {shard}")
        if own := [row for row in failed if _shard_of(row) == shard]:
            _fail(case, [each for each in findings if each.shard == shard] or [own[0].as_finding()])
        elif shard not in table.shards:
            SubElement(case, "skipped", message="Its result was not compared.")

    whole = SubElement(suite, "testcase", classname=command, name=_WHOLE)
    if others := [row for row in failed if _shard_of(row) is None]:
        _fail(whole, [each for row in others for each in row.findings] or findings or [others[0].as_finding()])
    elif table.verdict == "inconclusive":
        gaps = " ".join(f"{gap.message} {gap.fix}" for gap in table.gaps)
        SubElement(whole, "failure", type="inconclusive", message=spelled_out(gaps))
    SubElement(whole, "system-out").text = spelled_out(f"{table.verdict}: {table.scope}")
    return _document(suite)


def junit_error(command: str, message: str) -> str:
    """For a job that could not be done."""
    suite = Element("testsuite", name=f"qnn-runner {command}")
    case = SubElement(suite, "testcase", classname=command, name=_WHOLE)
    SubElement(case, "error", message=spelled_out(message))
    return _document(suite)


def _shard_of(row: Row) -> int | None:
    return row.subject.graph.shard if row.subject.graph else None


def _fail(case: Element, findings: Sequence[Finding]) -> None:
    first = findings[0]
    failure = SubElement(case, "failure", type=first.cause or "unknown", message=spelled_out(first.message))
    lines = (line for each in findings for line in (each.message, each.place, each.fix, *each.evidence))
    failure.text = spelled_out("\n".join(filter(None, lines)))


def _document(suite: Element) -> str:
    suite.set("tests", str(len(suite)))
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"*/{tag}"))))
    root = Element("testsuites")
    root.append(suite)
    indent(root)
    return tostring(root, "unicode") + "\n"
