"""A saved state as a trace. It has no hidden state, so all the shards are taken for one that shows only its cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_configs
from context_bins.contract.graphs import SLIDING, CachePort, Graph, Kind, Pipeline
from context_bins.contract.tensors import Array, Encoding, TensorSpec
from context_bins.findings import QnnRunnerError
from parity import policy
from parity.history.fed import KINDS
from parity.history.missing_inputs import ids_of_values
from parity.history.timeline import UNKNOWN
from parity.measure import is_nearer, relative_error
from parity.reference.batch import BATCH_ROWS, Tap, batch_with_no_past
from parity.reference.forward import as_fed
from parity.reference.model import Reference
from qnn_runner.feeds import Step, plan_steps, token_inputs
from qnn_runner.genie.state import WITHOUT_GENIE, CacheForm
from qnn_runner.states.saved import SavedState
from qnn_runner.trace import TracedCall

_ANOTHER_BUNDLE = "Give the bundle that it was saved from."


@dataclass(frozen=True, eq=False)
class StateTrace:
    state: SavedState
    whole: Bundle  # with one shard
    ids: list[int]  # of the cached tokens, and then perhaps the one that was chosen last

    @property
    def prompt_length(self) -> int:
        """Up to the last answer. The state does not say where earlier turns ended."""
        return len(self.ids) - self.state.generated

    def calls(self, layers: int) -> list[TracedCall]:
        """With the keys and values of the first so many layers that have any."""
        prompt = min(self.prompt_length, self.state.tokens)
        steps = plan_steps(self.whole.pipelines, 0, 0, prompt, self.state.tokens - prompt)
        return [self._call(step, saved_layers(self.whole)[:layers]) for step in steps]

    def _call(self, step: Step, layers: Sequence[int]) -> TracedCall:
        [graph], ids, outputs = step.pipeline.graphs, np.array(self.ids)[step.tokens], {}
        for port in (port for port in graph.cache if port.layer in layers):
            rows = _saved_rows(self.state, self.whole, port)[:, step.tokens]
            outputs[port.new.name] = port.from_rows(step.padded(rows.swapaxes(0, 1)).swapaxes(0, 1))
        inputs = {spec.name: spec.encode(rows).reshape(spec.shape) for spec, rows in token_inputs(graph, step, ids)}
        return TracedCall(step.index, graph, inputs, outputs, step.rows)


def saved_layers(bundle: Bundle) -> list[int]:
    """A recurrent layer has no keys and values, and no place in the file."""
    return sorted({port.layer for graph in bundle.pipelines[0].graphs for port in graph.cache})


def cache_form(bundle: Bundle) -> CacheForm:
    """Refuses a bundle whose states cannot be read, which is known before Genie runs."""
    graphs = bundle.pipelines[-1].graphs
    ports = [port for graph in graphs for port in graph.cache]
    forms = {((port.past or port.new).dtype, len(port.heads), port.head_size) for port in ports}
    layers = {port.layer for port in ports}
    recurrent = {port.layer for graph in graphs for port in graph.states}
    keys_a_layer = {sum(port.layer == layer and port.kind == "key" for port in ports) for layer in layers}
    unreadable = {
        "a sliding cache": SLIDING in bundle.group_names,
        "layers without a cache of their own": len(layers | recurrent) < graphs[-1].layers.stop,
        "caches of several shapes or types": len(forms) > 1 or len(keys_a_layer) > 1,
    }
    for what in (what for what, has_it in unreadable.items() if has_it):
        raise QnnRunnerError(f"{bundle.folder} has {what}, and Genie's states cannot be read for that. {WITHOUT_GENIE}")
    forecasts = (genie.dialog.forecast_rows for genie in find_genie_configs(bundle.folder).own)
    [(dtype, _, _)] = forms
    return CacheForm(dtype, keys_a_layer.pop(), next(filter(None, forecasts), 0))


def trace_of(state: SavedState, bundle: Bundle) -> StateTrace:
    whole, ids = _as_one_shard(state, bundle), state.history.tolist()
    if len(ids) > state.tokens + 1:
        ids = _without_repeats(state, _first_rows(state, whole, "value"))
    if not 0 <= min(ids) <= max(ids) < bundle.vocabulary:
        raise QnnRunnerError(f"{state.path} holds ids outside the vocabulary of {bundle.vocabulary}. {_ANOTHER_BUNDLE}")
    return StateTrace(state, whole, ids)


def likeliest_trace(
    readings: Sequence[SavedState], bundle: Bundle, reference: Reference, given: Sequence[int] = ()
) -> StateTrace:
    """The first reading, unless another's first layer is decisively nearer to PyTorch's.

    A state without ids starts with those that are `given`, and its first layer's values give the others away.
    """
    with_ids = [_with_ids(state, bundle, reference, given) for state in readings]
    traces = [trace_of(state, bundle) for state in with_ids if UNKNOWN not in state.history or state in readings]
    if not traces:
        raise QnnRunnerError(
            f"{readings[0].path} holds no ids, and its first layer's values do not give them away: they are rotated, "
            f"or wrong. Give all {readings[0].tokens} with --ids."
        )
    first, *rivals = traces
    return next((each for each in rivals if is_nearer(*(_first_errors(t, reference) for t in (each, first)))), first)


def _with_ids(state: SavedState, bundle: Bundle, reference: Reference, given: Sequence[int]) -> SavedState:
    if len(state.history):
        return state
    ids = np.array(given[: state.tokens], int)
    if len(ids) < state.tokens:
        whole = _as_one_shard(state, bundle)
        ids = np.append(ids, ids_of_values(reference, whole.graphs[0], _first_rows(state, whole, "value")[len(ids) :]))
    return replace(state, history=ids)


def _first_errors(trace: StateTrace, reference: Reference) -> Array:
    """Of the first layer's keys and values, by token."""
    state, ids = trace.state, np.array(trace.ids[: min(trace.state.tokens, BATCH_ROWS)])
    batch = batch_with_no_past(trace.whole.graphs[0], ids, *reference.rotary.tables(np.arange(len(ids))))
    made = as_fed(reference, [batch], until=0)
    return np.array([relative_error(_first_rows(state, trace.whole, k)[: len(ids)], made[Tap(0, k)]) for k in KINDS])


def _first_rows(state: SavedState, whole: Bundle, kind: Kind) -> Array:
    """Of layer 0, as real values: [tokens, H, D]"""
    ports = [port for port in whole.graphs[0].cache if (port.layer, port.kind) == (0, kind)]
    if not ports:
        raise QnnRunnerError(
            f"The ids in {state.path} cannot be paired with its rows, since the model's first layer is recurrent. "
            "Save a state after the first turn, or give every id with --ids."
        )
    return np.concatenate([port.new.decode(_saved_rows(state, whole, port)) for port in ports]).swapaxes(0, 1)


def _as_one_shard(state: SavedState, bundle: Bundle) -> Bundle:
    _check_sizes(state, bundle)
    graphs = (_as_one_graph(each, state, saved_layers(bundle)) for each in bundle.pipelines)
    return replace(bundle, pipelines=tuple(Pipeline((graph,)) for graph in graphs))


def _check_sizes(state: SavedState, bundle: Bundle) -> None:
    graphs = bundle.pipelines[0].graphs
    heads, channels = next(graph.widest_cache for graph in graphs if graph.cache)
    sizes = {"heads": (state.keys.shape[1], heads), "channels a head": (state.keys.shape[3], channels)}
    most = {"layers": (state.layers, len(saved_layers(bundle))), "tokens": (state.tokens, bundle.context)}
    sizes |= {what: (have, min(have, limit)) for what, (have, limit) in most.items()}
    for what, (have, wanted) in sizes.items():
        if have != wanted:
            raise QnnRunnerError(f"{state.path} has {have} {what}, and the bundle has {wanted}. {_ANOTHER_BUNDLE}")


def _as_one_graph(pipeline: Pipeline, state: SavedState, layers: list[int]) -> Graph:
    first, last = pipeline.graphs[0], pipeline.graphs[-1]
    layered = next(graph for graph in pipeline.graphs if graph.cache)
    ports = (port for graph in pipeline.graphs for port in graph.cache)
    cache = tuple(_as_saved(port, state, layers.index(port.layer)) for port in ports)
    states = tuple(port for graph in pipeline.graphs for port in graph.states)
    sides = (first.entry, layered.mask, layered.cos, layered.sin, layered.positions, layered.index)
    return replace(
        first,
        context=pipeline.context,
        layers=range(last.layers.stop),
        inputs=tuple(filter(None, (*sides, *(port.past for port in cache), *(port.past for port in states)))),
        outputs=tuple(port.new for port in cache),
        exit=last.exit,
        predicts=True,
        has_final_norm=True,
        groups=layered.groups,
        positions=layered.positions,
        cache=cache,
        states=states,
        widest_cache=layered.widest_cache,
        deepstack={},
        image_flags=None,
        carried_out=(),
        source=None,
        binary=None,
        parts=pipeline.graphs,
    )


def _saved_rows(state: SavedState, whole: Bundle, port: CachePort) -> Array:
    """[its heads, tokens, D]"""
    return np.asarray(
        (state.keys if port.kind == "key" else state.values)[saved_layers(whole).index(port.layer), port.heads]
    )


def _as_saved(port: CachePort, state: SavedState, place: int) -> CachePort:
    """With the scale that the file gives, and a name that is unique across shards."""
    dtype, encoding = (state.keys if port.kind == "key" else state.values).dtype, (port.past or port.new).encoding
    if dtype.kind != "f" and state.scales is not None and place < state.layers:
        scale = float(state.scales[KINDS.index(port.kind), place, port.heads.start])
        if not 0 < scale < np.inf:
            raise QnnRunnerError(f"{state.path} gives the scale {scale} for a quantized cache. {_ANOTHER_BUNDLE}")
        encoding = Encoding(scale, encoding.zero_point if encoding else 0)

    head = f"_h{port.heads.start}" if len(port.heads) < state.keys.shape[1] else ""

    def named(spec: TensorSpec, side: str) -> TensorSpec:
        return TensorSpec(f"past_{port.kind}_{port.layer}{head}_{side}", spec.shape, dtype.name, encoding)

    return replace(port, past=port.past and named(port.past, "in"), new=named(port.new, "out"))


def _without_repeats(state: SavedState, first_values: Array) -> list[int]:
    """Equal ids have equal values in the first layer. An id that repeats without them is where a turn begins."""
    rows: Sequence[Array] = list(first_values.reshape(state.tokens, 1, -1))
    ids, surplus = list[int](), len(state.history) - state.tokens - 1
    for token in state.history.tolist():
        at = len(ids)
        may_repeat = surplus > 0 and 0 < at < state.tokens and token == ids[-1]
        if may_repeat and relative_error(rows[at], rows[at - 1]).max() > policy.SAME_CACHED:
            surplus -= 1
        else:
            ids.append(token)
    if surplus:
        raise QnnRunnerError(
            f"The ids in {state.path} cannot be paired with its {state.tokens} cached tokens. Save a state after the "
            "first turn."
        )
    return ids
