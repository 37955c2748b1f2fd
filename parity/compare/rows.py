"""From errors by token and head to the table's rows, a call each. None of this needs PyTorch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.results.table import GraphId, Row, Subject
from context_bins.system.words import counted, some_of
from parity.history.shard_view import ShardView
from parity.reference.batch import Tap, exit_tap, taps_of
from qnn_runner.feeds import Step


@dataclass(frozen=True, eq=False)
class OutputErrors:
    """One output of a shard, for some tokens. The last three are [tokens, heads]."""

    view: ShardView
    tap: Tap
    tokens: Array
    known: Array
    error: Array
    tolerance: Array
    from_the_ids: bool = False  # what it was compared with was made from the ids, so it vouches for all shards before


def expected_rows(view: ShardView, run: str = "") -> Iterator[Row]:
    """Each output that the trace holds, unchecked."""
    for tap in taps_of(view.graph):
        for step, _ in _by_step(view, np.flatnonzero(view.tap(tap)[1].any(axis=1))):
            yield Row(_subject(view, tap, step, run))


def output_rows(output: OutputErrors, run: str = "", build: str = "") -> Iterator[Row]:
    """For each call, the token and head that are furthest beyond their tolerance, or else the bluntest."""
    is_known = output.known.any(axis=1)
    known, error, tolerance = (each[is_known] for each in (output.known, output.error, output.tolerance))
    fails = known & (error > tolerance)
    telling = np.where(fails, error / tolerance, np.where(known, -1 / (tolerance + error), -np.inf))
    for step, rows in _by_step(output.view, output.tokens[is_known]):
        at = np.unravel_index(telling[rows].argmax(), telling[rows].shape)
        subject = _subject(output.view, output.tap, step, run, build)
        row = Row.measured(subject, float(error[rows][at]), float(tolerance[rows][at]))
        yield row
        for graph in _vouched_for(output, step):
            call = Subject("call", graph=GraphId.of(graph, build), step=subject.step)
            if row.status == "passed" or call.graph == subject.graph:
                yield replace(row, subject=call, tokens=len(step.rows))
                yield cache_row(graph, step.start > 0, build)


def cache_row(graph: Graph, has_a_past: bool, build: str = "") -> Row:
    """Until a graph has run on earlier tokens, nothing vouches for how it reads its cache inputs."""
    subject = Subject("input", "of the cache", GraphId.of(graph, build))
    if has_a_past or not ((graph.cache or graph.states) and graph.slots):
        return Row(subject, "passed")
    return Row.left_out(subject, f"{graph.kind} graphs on an empty cache only")


def unread_file_rows(paths: Sequence[str], dump: str = "") -> list[Row]:
    """A file that may be a tensor, and was not read as one, could hold the fault."""
    if not paths:
        return []
    message = f"{counted(len(paths), 'file')} of the dump could not be read as a tensor of this bundle: "
    fix = "Name each step_N/shard_K/in|out/<tensor>.raw, with a name that `inspect` lists, or move it out."
    return [Row.blocked(Subject("file", dump), f"{message}{some_of(paths)}.", fix)]


def _by_step(view: ShardView, tokens: Array) -> Iterator[tuple[Step, Array]]:
    """Each step that fed some of these tokens, and their places among them."""
    order = np.argsort(tokens, kind="stable")
    for step in view.conversation.steps:
        first, end = np.searchsorted(tokens, (step.start, step.tokens.stop), sorter=order)
        if first < end:
            yield step, order[first:end]


def _subject(view: ShardView, tap: Tap, step: Step, run: str, build: str = "") -> Subject:
    graph = step.pipeline.graphs[view.graph.shard - 1]
    name = "result" if tap.kind == "exit" else f"{tap.kind}{' state' if tap.is_state else 's'} of layer {tap.layer}"
    return Subject("output", name, GraphId.of(graph.part_with(tap.layer), build), (run, step.index))


def _vouched_for(output: OutputErrors, step: Step) -> list[Graph]:
    """The graphs whose results this output stands for."""
    tap, own = output.tap, step.pipeline.graphs[output.view.graph.shard - 1]
    if own.parts:  # no result shows, so each goes by its last values
        return [part for part in own.parts if tap == _last_values(part, own)]
    graphs = step.pipeline.graphs if output.from_the_ids else [own]
    return [graph for graph in graphs if exit_tap(graph) == tap or graph.shard < own.shard]


def _last_values(part: Graph, whole: Graph) -> Tap | None:
    """Or, for a part that has none, the first that come after it."""
    later = [port.layer for port in whole.cache if port.layer >= part.layers.stop]
    layers = [port.layer for port in part.cache[-1:]] or later
    return Tap(layers[0], "value") if layers else None
