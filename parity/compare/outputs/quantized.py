"""Noise or bug, in quantized shards.

With ONNX source there are two sharp questions in place of one blunt one. Is the backend's result that of the same
graph on the host? And is that graph, with its activations left in float, PyTorch with the graph's own weights?
With binaries alone, the noise to expect is estimated.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from parity import policy
from parity.basis.rebased import basis_of, floats_for
from parity.compare.inputs.batches import Batching
from parity.compare.outputs.errors import Errors, Tolerances, beyond
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized_weights import GraphsOwnWeights, RoundedWeights, own_weights
from parity.compare.outputs.targets import ExecutionTargets
from parity.history.fed import output_taps, starts_with_attention
from parity.history.timeline import UNKNOWN
from parity.measure import is_nearer, relative_error
from parity.reference.batch import BATCH_ROWS, Precision, Tap, Taps, batch_with_no_past, own_floats
from parity.reference.forward import as_fed
from parity.reference.model import Reference
from parity.reference.noise import USUAL_SLACKS, rounding
from qnn_runner.backends.ort import OrtBackend, UnoptimizedOrtBackend
from qnn_runner.backends.protocol import run_alone
from qnn_runner.feeds import Step

Rerun = dict[int, Mapping[str, Array]]  # native outputs, by step


def rerun(
    shard: Batching,
    steps: Sequence[Step],
    as_graph: Callable[[Graph], Graph] = lambda graph: graph,
    seed: int | None = None,
    host: type[OrtBackend] = OrtBackend,
) -> Rerun:
    """The calls again, on the host. With a seed, every quantized input but the mask is moved by up to one step."""
    random, results = np.random.default_rng(seed), Rerun()
    with host() as backend:
        for step in steps:
            graph, inputs = shard.view.call(step).graph, shard.full_inputs(step)
            for spec in graph.inputs:
                if seed is not None and spec.encoding and spec != graph.mask:
                    moves = spec.encoding.scale * random.uniform(-1, 1, spec.shape)
                    inputs[spec.name] = spec.encode(spec.decode(inputs[spec.name]) + moves)
            results[step.index] = run_alone(backend, as_graph(graph), inputs)
    return results


def rerun_in_float(shard: Batching, steps: Sequence[Step], as_graph: Callable[[Graph], Graph]) -> Rerun:
    """On graphs with float activations. Their last digits do not matter, so they need not be loaded as a run's are."""
    results = Rerun()
    for pipeline in dict.fromkeys(step.pipeline for step in steps):
        own = [step for step in steps if step.pipeline is pipeline]
        are_few = len(own) <= UnoptimizedOrtBackend.FEW_CALLS
        results |= rerun(shard, own, as_graph, host=UnoptimizedOrtBackend if are_few else OrtBackend)
    return results


def as_taps(shard: Batching, steps: Sequence[Step], outputs: Rerun) -> Taps:
    by_step = [output_taps(shard.view.call(step).graph, outputs[step.index], step.rows) for step in steps]
    return {tap: np.nan_to_num(np.concatenate([taps[tap] for taps in by_step])) for tap in by_step[0]}


def graph_check(reference: Reference, shard: Batching, targets: ExecutionTargets) -> LocalCheck:
    """The graph with float activations, on the inputs of the trace, against PyTorch with the graph's weights."""
    twin = shard.with_outputs(rerun_in_float(shard, shard.steps_of(shard.batches), targets.on_host))
    graphs = {batch.graph.source: batch.graph for batch in shard.batches if batch.graph.source}
    first, *others = [own_weights(reference, graph) for graph in graphs.values()]
    # A shard's graphs share their weights, unless one of them is damaged.
    weights = {name: held for found in (*others, first) for name, held in found.weights.items()}
    exact = Precision(floats_for(reference, own_floats(shard.view.graph)))
    batches = [*map(shard.as_run_again, shard.batches)]

    def given(held: Mapping[str, Array]) -> LocalCheck:
        return LocalCheck(reference, twin, batches, exact, [GraphsOwnWeights(held)])

    # Only an operator could undo a layer's one changed weight. If PyTorch with that weight is the graph, none does.
    is_another_recipe = first.is_another_recipe and not (first.lone and given({**weights, **first.lone}).passes)
    has_unread_weights = any(source.arithmetic.unread for source in graphs)
    if has_unread_weights or is_another_recipe or basis_of(reference).rests_on_the_rows:
        return estimated_check(reference, twin, targets.precision, [GraphsOwnWeights(_unmapped(reference, weights))])
    check = given(weights)
    tuned = {name: held for name, (held, nearest) in first.maybe_tuned.items() if _is_tuned(check, name, held, nearest)}
    return given({**weights, **tuned}) if tuned else check


def _is_tuned(check: LocalCheck, parameter: str, held: Array, nearest: Array) -> bool:
    """GPTQ moves a matrix further than rounding does, but along directions that its inputs hardly take."""

    def effect(values: Array) -> float:
        taps = check.trial(GraphsOwnWeights({parameter: values}))
        return sum(float(relative_error(rows, check.expected[tap]).mean()) for tap, rows in taps.items())

    return effect(held) < policy.RECIPE_ALLOWANCE * effect(nearest)


def _unmapped(reference: Reference, weights: Mapping[str, Array]) -> dict[str, Array]:
    """Less those that may hold a fitted map of the cache, which the reference applies by itself."""
    basis, mapped = basis_of(reference), set[str]()
    for layer in (layer for layer, each in basis.keys.items() if each.is_fitted):
        mapped.update(reference.modules(layer, "query", "key", "query norm", "key norm"))
    for layer in (layer for layer, each in basis.values.items() if each.is_fitted):
        mapped.update(reference.modules(layer, "value", "attention output"))
    return {name: values for name, values in weights.items() if name.rpartition(".")[0] not in mapped}


class BackendCheck(LocalCheck):
    """The trace's outputs against the same quantized graph on ONNX Runtime.

    One step's difference in one rounding changes all later ones. So the floor is how far the graph is from itself,
    with its inputs moved by a step, and with its activations in float.
    """

    def __init__(self, graph_check: LocalCheck, shard: Batching, targets: ExecutionTargets) -> None:
        self._steps, self._graph_check, self.targets = shard.steps_of(shard.batches), graph_check, targets
        super().__init__(graph_check.reference, shard, shard.batches, targets.precision)

    @property
    def in_pytorch(self) -> LocalCheck:
        return self._graph_check

    @property
    def _unsampled_margin(self) -> float:
        return policy.UNSAMPLED_MARGIN * self.precision.kernel_gain

    def _expect(self) -> Taps:
        if self.targets.is_the_host:  # it would only give the same codes again
            return as_taps(
                self.batching, self._steps, {step.index: self.view.call(step).outputs for step in self._steps}
            )
        return as_taps(self.batching, self._steps, rerun(self.batching, self._steps))

    def _noise_sample(self, seed: int) -> Taps:
        return self._largest_errors(self._noisy(seed), np.ones(len(self.tokens), bool))

    def _noisy(self, seed: int) -> Taps:
        exact = self._graph_check
        if seed == 0:
            return {tap: exact.view.tap(tap)[0][self.tokens] for tap in self.expected}
        moved = as_taps(self.batching, self._steps, rerun(self.batching, self._steps, seed=seed))
        # Whatever has no encoding runs in the backend's floats.
        rounded = exact.trial(rounding(Precision(self.precision.floats), seed))
        return {
            tap: rows + self.precision.kernel_gain * (moved[tap] - rows) + (rounded[tap] - exact.expected[tap])
            for tap, rows in self.expected.items()
        }


class EstimatedCheck(LocalCheck):
    """Quantized weights that cannot be read. Its tolerance also allows for another recipe and a little clipping."""

    def _tolerances(self, errors: Errors, margin: float) -> Tolerances:
        by_noise = super()._tolerances(errors, margin)
        tolerances = {tap: np.maximum(by_noise[tap], self._recipe_reach[tap]) for tap in errors}
        # Any calibration leaves the odd token of new text a little beyond the range of an inner tensor.
        ids, fails = self.view.conversation.ids[self.tokens], beyond(errors, tolerances)
        if all(are_odd_tokens(ids[rows], fails[rows]) for rows in map(self.rows_of, self.graphs)):
            return {tap: np.maximum(each, policy.NOTABLE_CLIPPING) for tap, each in tolerances.items()}
        return tolerances

    @cached_property
    def _recipe_reach(self) -> dict[Tap, float]:
        return _recipe_reach(self)


def are_odd_tokens(ids: Array, fails: Array) -> bool:
    """A token that is clipped is clipped wherever it stands, so one that fails every time counts once."""
    always = fails & ~np.isin(ids, ids[~fails]) & (ids != UNKNOWN)
    repeats = int(always.sum()) - len(np.unique(ids[always]))
    count = len(ids) - repeats
    return bool(fails.sum() - repeats <= max(policy.CLIPPED_TOKENS * count, count > 1))


def estimated_check(
    reference: Reference, shard: Batching, precision: Precision, read: Sequence[GraphsOwnWeights] = ()
) -> LocalCheck:
    """Weights of a stated precision, but for any that could be `read`. If they are rounded to nearest, the
    reference's are as well."""
    entry = shard.view.graph.entry
    precision = replace(precision, hidden_step=entry.encoding.scale if entry.encoding else 0.0)
    if _shows_first_values(shard) and not basis_of(reference).is_fitted:
        ways = [RoundedWeights(reference, precision.weight_bits or 8, slack) for slack in USUAL_SLACKS]
        errors = {way: _first_errors(reference, shard, [way]) for way in ways}
        nearest = min(errors, key=lambda way: float(np.median(errors[way])))
        if is_nearer(errors[nearest], _first_errors(reference, shard, [])):
            given = replace(precision, weights_given=True)
            return EstimatedCheck(reference, shard, shard.batches, given, [nearest, *read])
    return EstimatedCheck(reference, shard, shard.batches, precision, read)


def _recipe_reach(check: LocalCheck) -> dict[Tap, float]:
    """The error that keeping some weights at more bits, smoothing them or rounding them otherwise can cause."""
    unrounded = [patch for patch in check.base if not isinstance(patch, RoundedWeights | GraphsOwnWeights)]
    if not any(isinstance(patch, RoundedWeights) for patch in check.base):
        return dict.fromkeys(check.expected, 0.0)
    plain = as_fed(check.reference, check.batches, unrounded)
    return {
        tap: policy.RECIPE_ALLOWANCE * relative_error(rows, check.expected[tap]).max() for tap, rows in plain.items()
    }


def another_recipe_explains(check: LocalCheck) -> bool:
    """For a check in which mistakes have been granted: whether what is left is worth a search."""
    reach = _recipe_reach(check)
    allowed = {tap: np.maximum(reach[tap], policy.FACTOR * error.floor) for tap, error in check.errors.items()}
    return all((error.error <= allowed[tap]).all() for tap, error in check.errors.items())


def measured_weight_bits(reference: Reference, shards: Sequence[Batching]) -> int | None:
    """A shard's first values have passed one matrix only, so they show how coarse the weights are."""
    votes = []
    for shard in filter(_shows_first_values, shards):
        spec = next(port.new for port in shard.view.graph.cache if port.kind == "value")
        exact = _first_values(reference, shard, [])
        edge = np.median(relative_error(spec.decode(spec.encode(exact)), exact))
        errors, misfits = _first_errors(reference, shard, []), {}
        for bits in (4, 8):
            rounded = _first_values(reference, shard, [RoundedWeights(reference, bits)])
            expected = np.hypot(edge, np.median(relative_error(rounded, exact)))
            misfits[bits] = np.maximum(errors / expected, expected / (errors + policy.LEAST_FLOOR))
        # To take fine weights for coarse ones can miss a fault, but it invents none.
        votes.append(8 if is_nearer(misfits[8], misfits[4]) else 4)
    if not votes:
        return None
    return 4 if votes.count(4) >= votes.count(8) else 8


def _telling_tokens(shard: Batching) -> Array:
    """Some for which both the shard's entry and its first values are known."""
    view = shard.view
    known = view.tap(Tap(view.graph.layers.start, "value"))[1].any(axis=1)
    return np.flatnonzero(known & view.entry_known)[:BATCH_ROWS]


def _shows_first_values(shard: Batching) -> bool:
    return starts_with_attention(shard.view.graph) and _telling_tokens(shard).size > 0


def _first_values(reference: Reference, shard: Batching, patches: Sequence[RoundedWeights]) -> Array:
    view, tokens = shard.view, _telling_tokens(shard)
    batch = batch_with_no_past(view.graph, view.entry[tokens], view.cos[tokens], view.sin[tokens])
    layer = view.graph.layers.start
    return as_fed(reference, [batch], patches, until=layer)[Tap(layer, "value")]


def _first_errors(reference: Reference, shard: Batching, patches: Sequence[RoundedWeights]) -> Array:
    tap, tokens = Tap(shard.view.graph.layers.start, "value"), _telling_tokens(shard)
    values, known = (rows[tokens] for rows in shard.view.tap(tap))
    return np.asarray(relative_error(values, _first_values(reference, shard, patches))[known])
