"""Activations whose range is so wide, for the sake of a few huge values, that their usual ones are rounded away."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Graph, Pipeline
from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from context_bins.system.progress import track
from parity import policy
from parity.drive.tokens import TokenPlan, drive
from parity.reference.forward import FreeRun
from parity.reference.model import Reference
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.programs import program_of
from qnn_runner.scheduler import Scheduler
from qnn_runner.trace import TracedCall

_LEAST_BITS = 16  # fewer are a choice, as for the cache


@dataclass(frozen=True)
class Coarse:
    graph: Graph
    tensor: str
    step: float
    typical: float  # the root mean square of its median row
    peak: float  # that its encoding reaches

    @property
    def fits_fp16(self) -> bool:
        return self.peak < float(np.finfo(np.float16).max)


def coarse_in(call: TracedCall) -> Iterator[Coarse]:
    """Without source, only the hidden state that leaves the shard can be seen."""
    graph = call.graph
    if graph.source:
        program = program_of(graph)
        in_float = program_of(program.with_float_activations())
        inner = in_float.activations() - {spec.name for spec in graph.inputs}
        every = [each for each in program.quantizers() if each.tensor in inner and each.bits >= _LEAST_BITS]
        [values] = in_float.values(list({each.tensor: None for each in every}), [call.inputs]) if every else [{}]
        seen = [(each.tensor, values[each.tensor], each.scale, (each.low, each.high)) for each in every]
    elif (spec := graph.exit).encoding and spec.name in call.outputs:
        rows = spec.decode(call.outputs[spec.name]).reshape(graph.exit_rows, -1)[call.rows or slice(None)]
        seen = [(spec.name, rows, spec.encoding.scale, spec.limits)]
    else:
        seen = []
    for tensor, rows, step, limits in seen:
        if (typical := _typical(rows)) and step > policy.COARSE_STEP * typical:
            yield Coarse(graph, tensor, step, typical, max(map(abs, limits)))


def _typical(values: Array) -> float:
    rows = np.atleast_2d(values).astype(np.float64)
    return float(np.median(np.sqrt(np.mean(rows**2, axis=-1))))


def coarse_tensors(bundle: Bundle, ids: Sequence[int]) -> list[Coarse]:
    """Of a bundle with source: in the first call of its widest graphs, and in one that decodes."""
    ids = ids[: min(bundle.pipelines[0].width + 1, bundle.pipelines[0].context)]
    with OrtBackend() as backend:
        trace = drive(bundle, backend, TokenPlan([*ids[:-1]], [*ids[-1:]])).trace
    return [each for call in track(trace, "Looking for coarse steps") for each in coarse_in(call)]


def by_graph(bundle: Bundle, coarse: Sequence[Coarse]) -> Mapping[Graph, set[str]]:
    """The graphs of other contexts have the same tensors. A cut is one tensor, on both of its sides and in all."""
    found = {graph: set[str]() for graph in bundle.graphs}
    for each in coarse:
        for graph in bundle.graphs:
            if (graph.shard, graph.width) == (each.graph.shard, each.graph.width):
                found[graph].add(each.tensor)
    for shard in {graph.shard for graph in bundle.graphs if _leaves_coarse(graph, found[graph])}:
        for before, after in (each.graphs[shard - 1 : shard + 1] for each in bundle.pipelines):
            found[before].add(before.exit.name)
            found[after].add(after.entry.name)
    return found


def _leaves_coarse(graph: Graph, tensors: set[str]) -> bool:
    quantizers = program_of(graph).quantizers() if tensors and not graph.predicts else []
    return any(each.codes == graph.exit.name and each.tensor in tensors for each in quantizers)


@dataclass(frozen=True, eq=False)
class CoarseSteps:
    """Each thing is worked out when it is first asked for."""

    bundle: Bundle
    reference: Reference
    ids: Sequence[int]
    calls: Sequence[TracedCall]  # of the run that is judged

    @cached_property
    def has_source(self) -> bool:
        return all(graph.source for graph in self.bundle.graphs)

    @cached_property
    def tensors(self) -> list[Coarse]:
        """The coarsest first."""
        if not self.bundle.activation_bits:
            return []
        if self.has_source:
            found = coarse_tensors(self.bundle, self.ids)
        else:
            found = [each for call in {call.graph: call for call in self.calls}.values() for each in coarse_in(call)]
        return sorted(found, key=lambda each: (each.graph.width == 1, -each.step / each.typical))

    def kl_with_and_without(self) -> tuple[float, float]:
        """Of the graphs themselves on the host: as they are, and with these tensors in float."""
        names, prompt = by_graph(self.bundle, self.tensors), self.ids[: min(policy.ENOUGH_TOKENS, self.bundle.context)]
        mended = [
            Pipeline(tuple(program_of(graph).with_floats_for(names[graph]) for graph in pipeline.graphs))
            for pipeline in self.bundle.pipelines
        ]
        expected = FreeRun(self.reference).logits(prompt)
        return _kl(self.bundle, prompt, expected), _kl(replace(self.bundle, pipelines=tuple(mended)), prompt, expected)


def _kl(bundle: Bundle, prompt: Sequence[int], expected: Array) -> float:
    """Graphs that give their last row's logits alone decode instead."""
    with OrtBackend() as backend:
        scheduler = Scheduler(bundle, backend, [each for each in bundle.pipelines if not each.pads_left])
        observed = np.concatenate([*scheduler.replay(prompt, [], by_shard=True)])
    return float(kl_divergence(expected[-len(observed) :], observed).mean())
