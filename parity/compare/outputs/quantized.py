"""Noise or bug, in quantized shards.

With ONNX source there are two sharp questions in place of one blunt one. Is the backend's result that of the same
graph on the host? And is that graph, with its activations left in float, PyTorch with the graph's own weights?
With binaries alone, the noise to expect is estimated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from parity.compare.inputs.batches import Batching
from parity.compare.outputs.ladder import Ladder
from parity.compare.outputs.local import LocalCheck, output_taps
from parity.compare.outputs.quantized_weights import GraphsOwnWeights, RoundedWeights
from parity.locate.divergence import place
from parity.measure import FACTOR, relative_error
from parity.reference.forward import Batch, Tap, Taps, as_fed
from parity.reference.model import Reference
from parity.reference.noise import Precision, rounding
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import run_alone
from qnn_runner.feeds import Step

# HTP's 4-bit MatMul is coarser than its 8-bit one: a healthy SmolLM2 shard is up to 3.4 floors off without this.
_INT4_KERNELS = 2.5

Rerun = dict[int, Mapping[str, Array]]  # native outputs, by step


def checked_steps(shard: Batching, batches: Sequence[Batch]) -> list[Step]:
    starts = {token for batch in batches for token in batch.tokens}
    return [step for step, _ in shard.view.calls() if step.start in starts]


def rerun(shard: Batching, steps: Sequence[Step], as_graph: Callable[[Graph], Graph], seed: int | None = None) -> Rerun:
    """The calls again, on the host. With a seed, every quantized input but the mask is moved by up to one step."""
    random, results = np.random.default_rng(seed), Rerun()
    with OrtBackend() as backend:
        for step in steps:
            graph, inputs = shard.view.call(step).graph, shard.full_inputs(step)
            for spec in (spec for spec in graph.inputs if seed is not None and spec.encoding and spec != graph.mask):
                inputs[spec.name] = spec.encode(
                    spec.decode(inputs[spec.name]) + spec.step(inputs[spec.name]) * random.uniform(-1, 1, spec.shape)
                )
            results[step.index] = run_alone(backend, as_graph(graph), inputs)
    return results


def as_taps(shard: Batching, steps: Sequence[Step], outputs: Rerun) -> Taps:
    each = [output_taps(shard.view.call(step).graph, outputs[step.index], step.rows) for step in steps]
    return {tap: np.nan_to_num(np.concatenate([taps[tap] for taps in each])) for tap in each[0]}


def graph_check(reference: Reference, shard: Batching, ladder: Ladder) -> LocalCheck:
    """The graph with float activations, on the inputs of the trace, against PyTorch with the graph's weights."""
    twin = shard.with_outputs(rerun(shard, checked_steps(shard, shard.batches), ladder.on_host))
    sources = {graph.source: graph for graph in dict.fromkeys(batch.graph for batch in shard.batches) if graph.source}
    # A shard's graphs share their weights, unless one of them is damaged.
    granted = [GraphsOwnWeights(reference, graph, source) for source, graph in sources.items()]
    if granted[0].matrices_left_out > 0.5:  # a recipe that moves scales between matrices, or another checkpoint
        return estimated_check(reference, twin, ladder.precision)
    granted[0].weights = {name: held for each in granted[::-1] for name, held in each.weights.items()}
    return LocalCheck(reference, twin, shard.batches, Precision(), granted[:1])


class BackendCheck(LocalCheck):
    """The trace's outputs against the same quantized graph on ONNX Runtime.

    One step's difference in one rounding changes all later ones. So the floor is how far the graph is from itself,
    with its inputs moved by a step, and with its activations in float.
    """

    def __init__(self, graph_check: LocalCheck, shard: Batching, precision: Precision) -> None:
        self._steps, self._graph_check = checked_steps(shard, shard.batches), graph_check
        super().__init__(graph_check.reference, shard, shard.batches, precision)

    def finding(self, backend: str) -> Finding:
        found, _, step = place(self, "the same graph on ONNX Runtime")
        call = self.view.call(step)
        return replace(
            found,
            message=f"Shard {found.shard} gives other results ({backend}) than the same quantized graph on the host.",
            origin="backend" if len(call.inputs) == len(call.graph.inputs) else "unknown",
            fix="Check that what ran was compiled from this graph and is whole, and try another QNN release.",
        )

    def _expect(self) -> Taps:
        return as_taps(self.batching, self._steps, rerun(self.batching, self._steps, lambda graph: graph))

    def _noisy(self, seed: int) -> Taps:
        if seed == 0:
            return {tap: self._graph_check.view.tap(tap)[0][self.tokens] for tap in self.expected}
        moved = as_taps(self.batching, self._steps, rerun(self.batching, self._steps, lambda graph: graph, seed))
        # Whatever has no encoding runs in the backend's floats.
        exact = self._graph_check
        rounded = as_fed(self.reference, self.batches, [*exact.base, rounding(Precision(self.precision.floats), seed)])
        gain = _INT4_KERNELS if self.precision.floats == "float16" and self.precision.weight_bits == 4 else 1
        noise = {
            tap: gain * (rows - self.expected[tap]) + rounded[tap] - exact.expected[tap] for tap, rows in moved.items()
        }
        return {tap: rows + noise[tap] for tap, rows in self.expected.items()}


def estimated_check(reference: Reference, shard: Batching, precision: Precision) -> LocalCheck:
    """Binaries of a stated precision. If their weights are rounded to nearest, the reference's are as well."""
    graph = shard.view.graph
    precision = replace(precision, hidden_step=graph.entry.encoding.scale if graph.entry.encoding else 0.0)
    if graph.cache:
        ways = [RoundedWeights(reference, precision.weight_bits or 8, slack) for slack in (0.5, 1, 0)]
        error, rounded = min(((_first_error(reference, shard, [way]), way) for way in ways), key=lambda each: each[0])
        if error < 0.7 * _first_error(reference, shard, []):
            return LocalCheck(reference, shard, shard.batches, replace(precision, weights_given=True), [rounded])
    return LocalCheck(reference, shard, shard.batches, precision)


def another_recipe_explains(check: LocalCheck) -> bool:
    """Whether the error is no more than keeping some weights at more bits, or rounding them otherwise, can cause."""
    if not any(isinstance(tweak, RoundedWeights) for tweak in check.base):
        return False
    plain = as_fed(
        check.reference, check.batches, [tweak for tweak in check.base if not isinstance(tweak, RoundedWeights)]
    )
    reach = {tap: 1.25 * relative_error(rows, check.expected[tap]).max() for tap, rows in plain.items()}
    return all(
        (error.error <= np.maximum(reach[tap], FACTOR * error.floor)).all() for tap, error in check.errors.items()
    )


def measured_weight_bits(reference: Reference, shards: Sequence[Batching]) -> int | None:
    """A shard's first values have passed one matrix only, so they show how coarse the weights are."""
    votes = []
    for shard in (shard for shard in shards if shard.view.graph.cache and shard.batches):
        graph, first = shard.view.graph, partial(_first_error, reference, shard)
        spec = next(port.new for port in graph.cache if port.kind == "value")
        exact = as_fed(reference, shard.batches[:1], until=graph.layers.start)[Tap(graph.layers.start, "value")]
        edge = np.median(relative_error(spec.decode(spec.encode(exact)), exact))
        coarse = np.median(relative_error(_first_values(reference, shard, [RoundedWeights(reference, 4)]), exact))
        votes.append(4 if first([]) > np.hypot(1.5 * edge, coarse / 3) else 8)
    return int(np.median(votes)) // 4 * 4 if votes else None


def _first_values(reference: Reference, shard: Batching, tweaks: Sequence[RoundedWeights]) -> Array:
    layer = shard.view.graph.layers.start
    return as_fed(reference, shard.batches[:1], tweaks, until=layer)[Tap(layer, "value")]


def _first_error(reference: Reference, shard: Batching, tweaks: Sequence[RoundedWeights]) -> float:
    values, known = (
        rows[shard.batches[0].tokens] for rows in shard.view.tap(Tap(shard.view.graph.layers.start, "value"))
    )
    errors = relative_error(values, _first_values(reference, shard, tweaks))[known]
    return float(np.median(errors)) if errors.size else 0.0
