"""Ranges that are too narrow, or that differ on the two sides of a hand-over."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, Source
from context_bins.contract.tensors import Encoding
from context_bins.editing.model_file import ModelFile
from context_bins.editing.ranges import Coding, Limits, codings_of, covering, drop_encodings, masked_tensors, recode
from context_bins.findings import Finding
from parity import policy
from parity.drive.further_runs import run_on_prose
from parity.drive.tokens import TokenPlan, drive
from parity.locate.clipping import clipping_of
from parity.locate.coarse_steps import by_graph, coarse_tensors
from parity.repair.remedies import Fits, has_source, in_a_graph, mends
from parity.repair.working_copy import WorkingCopy
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.programs import program_of
from qnn_runner.trace import TracedCall

Stored = tuple[Path, Coding]  # an encoding in one file
_USUAL_MASK_DEPTH, _DEEPER = 100, 4
_DECODED = 3  # tokens, so that the token graphs are measured too


class _Codings:
    """Of a whole bundle."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._by_file = {source.path: codings_of(source) for source in map(_source, bundle.graphs)}

    def of(self, graph: Graph, codes: str) -> Stored | None:
        path = _source(graph).path
        return (path, self._by_file[path][codes]) if codes in self._by_file[path] else None

    def hand_overs(self) -> list[list[Stored]]:
        """Groups of edges that pass values on to one another: the sides of a cut, and those of one cache."""
        groups: dict[object, list[Stored | None]] = defaultdict(list)
        for graph in self._bundle.graphs:
            groups[graph.shard].append(self.of(graph, graph.exit.name))
            groups[graph.shard - 1].append(self.of(graph, graph.entry.name))
            for port in graph.cache:
                groups[port.layer, port.kind, port.heads] += [
                    self.of(graph, s.name) for s in (port.past, port.new) if s
                ]
        return [[*filter(None, group)] for group in groups.values() if any(group)]


def _source(graph: Graph) -> Source:
    return graph.source or Source(Path())


def _joined(*limits: Limits) -> Limits:
    return min(low for low, _ in limits), max(high for _, high in limits)


def _write(copy: WorkingCopy, encodings: Mapping[Stored, Encoding]) -> None:
    def edit(file: ModelFile, _: Graph) -> None:
        recode(file, {coding: new for (path, coding), new in encodings.items() if path == file.source.path})

    copy.edit_graphs(edit)


@mends(in_a_graph("clipping"), "Widen the ranges that cut values off.")
def clipped_ranges(_: Finding, copy: WorkingCopy) -> None:
    """A narrow edge hides how far the values after it go, so they are measured again after each widening."""
    for _round in range(copy.original.shards + 2):
        bundle = copy.source()
        codings, needed = _Codings(bundle), dict[Stored, Limits]()
        for graph, codes, limits in _beyond_their_ranges(bundle, copy.ids):
            if stored := codings.of(graph, codes):
                needed[stored] = _joined(limits, needed.get(stored, limits))
        for group in codings.hand_overs():
            if of_the_group := [needed[stored] for stored in group if stored in needed]:
                needed |= dict.fromkeys(group, _joined(*of_the_group))
        if not needed:
            return
        _write(copy, {stored: covering(stored[1].spec, limits) for stored, limits in needed.items()})


def _beyond_their_ranges(bundle: Bundle, ids: list[int]) -> Iterator[tuple[Graph, str, Limits]]:
    """On the tokens that the fault showed on, and on prose."""
    room = max(pipeline.slots for pipeline in bundle.pipelines) + 1
    plans = [_partly_decoded(each[:room]) for each in (ids, run_on_prose(bundle).prompt) if each]
    with OrtBackend() as backend:
        calls = [call for plan in plans for call in drive(bundle, backend, plan).trace]
    for graph in dict.fromkeys(call.graph for call in calls):
        for codes, limits in _clipped_in(graph, [call for call in calls if call.graph is graph]):
            # The graphs of other contexts have not run, and have the same tensors.
            alike = [each for each in bundle.graphs if (each.shard, each.width) == (graph.shard, graph.width)]
            yield from ((each, codes, limits) for each in alike)


def _partly_decoded(ids: list[int]) -> TokenPlan:
    prompt = max(len(ids) - _DECODED, 1)
    return TokenPlan(ids[:prompt], ids[prompt:])


def _clipped_in(graph: Graph, calls: list[TracedCall]) -> Iterator[tuple[str, Limits]]:
    program = program_of(graph)
    in_float = program_of(program.with_float_activations())
    inner = in_float.activations() - {spec.name for spec in graph.inputs}
    every = [each for each in program.quantizers() if each.tensor in inner]
    names = list(dict.fromkeys(each.tensor for each in every))
    by_call = in_float.values(names, [call.inputs for call in calls]) if names else []
    for call, values in zip(calls, by_call, strict=False):
        for each in every:
            clipped = clipping_of(each, values[each.tensor], graph.width, call.rows or range(graph.width))
            meant = values[each.tensor][values[each.tensor] > policy.BLOCKED_SCORE]
            if clipped and clipped.loss > policy.WORTH_WIDENING and meant.size:
                low, high = (policy.WIDENING_HEADROOM * float(end) for end in (meant.min(), meant.max()))
                yield each.codes, (low if meant.min() < each.low else 0, high if meant.max() > each.high else 0)


@mends(in_a_graph("resolution", "step"), "Leave the activations whose steps are too coarse in fp16, cuts included.")
def coarse_steps(_: Finding, copy: WorkingCopy) -> None:
    bundle = copy.source()
    coarse = [each for each in coarse_tensors(bundle, run_on_prose(bundle).prompt) if each.fits_fp16]
    by_file = {_source(graph).path: names for graph, names in by_graph(bundle, coarse).items()}
    copy.edit_graphs(lambda file, _: drop_encodings(file, by_file[file.source.path]))


def _with_source(cause: str) -> Fits:
    """The host is blamed for these, and other encodings in the graphs would spare it."""
    return lambda finding, bundle: finding.cause == cause and has_source(bundle) and _has_encodings(bundle)


def _has_encodings(bundle: Bundle) -> bool:
    return any(spec.encoding for graph in bundle.graphs for spec in graph.inputs)


@mends(
    _with_source("encoding-mismatch"), "Give both sides of each hand-over one encoding, so that bytes can be copied."
)
def equal_sides(_: Finding, copy: WorkingCopy) -> None:
    encodings: dict[Stored, Encoding] = {}
    for group in _Codings(copy.source()).hand_overs():
        specs = [coding.spec for _, coding in group]
        if len({spec.dtype for spec in specs}) == 1:
            widest = max(specs, key=lambda spec: spec.limits[1] - spec.limits[0])
            encodings |= dict.fromkeys(group, covering(widest, _joined(*(spec.limits for spec in specs))))
    _write(copy, encodings)


@mends(_with_source("mask-weak"), "Let the mask's encoding, and that of the masked scores, reach deeper.")
def deeper_mask(_: Finding, copy: WorkingCopy) -> None:
    bundle = copy.source()
    codings, encodings = _Codings(bundle), dict[Stored, Encoding]()
    masks = [(graph, group.mask) for graph in bundle.graphs for group in graph.groups if group.mask.encoding]
    for graph, mask in masks:
        further = max(_USUAL_MASK_DEPTH, -_DEEPER * mask.limits[0]) + mask.limits[0]
        for stored in filter(None, (codings.of(graph, name) for name in masked_tensors(_source(graph), mask.name))):
            spec = stored[1].spec
            encodings[stored] = covering(spec, (spec.limits[0] - further, 0))
    _write(copy, encodings)
