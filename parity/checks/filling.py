"""This room's entry: the table, from the comparisons of the traces and the checks that only their source knows."""

from collections.abc import Iterable, Iterator, Mapping

from context_bins.results.table import Row, Subject, Table
from parity.checks.calls import call_rows, layer_rows, open_questions
from parity.checks.contest import Contests, contest_rows
from parity.compare.comparison import Comparison

_NOTHING = Row.blocked(
    Subject("run", "as a whole"),
    "No shard's result could be compared with PyTorch.",
    "Dump the outputs too, with the ids from step 0 on or with all of each call's inputs.",
)


def with_comparisons(table: Table, comparisons: Mapping[str, Comparison], contests: Contests) -> Table:
    """The rows of their calls, blocks and layers, and of what they leave open. `comparisons` go by their run's name."""
    table = table.with_rows(row for run, each in comparisons.items() for row in call_rows(each, run))
    table = table.with_rows(contest_rows(contests))
    if len(table.having("passed", "failed", kind="call")) < len(table.shards) * table.steps:
        table = table.with_rows([Row.left_out(Subject("run", "calls"), "not each shard in each step")])
    # A fault stands whatever was covered.
    return table if table.faults else table.with_rows(_blind_spots(table, comparisons, contests))


def _blind_spots(table: Table, comparisons: Mapping[str, Comparison], contests: Contests) -> Iterator[Row]:
    if not table.shards:
        yield _NOTHING
        return
    unchecked = table.having("unchecked", kind="output")
    for run, comparison in comparisons.items():
        yield from open_questions(comparison, run, unchecked)
    conversations = [checked for each in comparisons.values() for checked in each.conversations]
    yield from layer_rows(conversations, contests, _has_source(comparisons.values()))


def _has_source(comparisons: Iterable[Comparison]) -> bool:
    return all(graph.source for comparison in comparisons for graph in comparison.history.bundle.graphs)
