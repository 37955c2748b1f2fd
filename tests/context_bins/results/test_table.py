"""The rules by which a table gives its verdict."""

from xml.etree import ElementTree

import pytest

from context_bins.results.junit import junit_xml
from context_bins.results.table import GraphId, Row, Subject, Table
from context_bins.system.words import percent

PROMPT, TOKEN = GraphId(1, 8, 32), GraphId(1, 1, 32)


def starting():
    return Table().with_rows(Row(Subject("graph", graph=graph)) for graph in (PROMPT, TOKEN))


def call(graph, error=0.01, tolerance=0.1):
    step = "", graph.width
    return [Row.measured(Subject(kind, graph=graph, step=step), error, tolerance) for kind in ("output", "call")]


def test_an_empty_table_earns_nothing():
    assert Table().verdict == starting().verdict == "inconclusive"


def test_a_row_that_no_check_reached_blocks_the_match():
    table = starting().with_rows(call(PROMPT))
    assert (table.verdict, table.exit_status) == ("inconclusive", 1)
    assert "(token, context 32) was not checked" in table.gaps[0].message
    assert table.with_rows(call(TOKEN)).verdict == "match"


def test_what_is_left_out_is_in_the_scope():
    table = starting().with_rows([*call(PROMPT), Row.left_out(Subject("graph", graph=TOKEN))])
    assert table.verdict == "match"
    assert table.scope == "the one shard, 1 step, not the token graphs; a fault above 11% would have shown"


@pytest.mark.parametrize("later", [call(TOKEN), [Row.left_out(row.subject) for row in call(TOKEN)]])
def test_nothing_overrules_a_failure(later):
    table = starting().with_rows([*call(PROMPT), *call(TOKEN, error=0.2)]).with_rows(later)
    assert table.verdict == "diverged"
    assert ElementTree.fromstring(junit_xml("parity", table, [])).find("testsuite").get("failures") == "1"


def test_nan_fails():
    assert Row.measured(Subject("loss"), float("nan"), 1).status == "failed"


def test_loss_alone_is_degraded():
    healthy = starting().with_rows([*call(PROMPT), *call(TOKEN)])
    assert healthy.with_rows([Row.measured(Subject("loss"), 0.3, 0.2)]).verdict == "degraded"


def test_a_sensitivity_is_never_rounded_down():
    assert [percent(share, round_up=True) for share in (0.1341, 0.15, 1.01e-5, 2.0)] == [
        "14%",
        "15%",
        "0.0011%",
        "200%",
    ]
