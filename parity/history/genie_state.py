"""A Genie state as a trace. It has no hidden state, so all the shards are taken for one that shows only its cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_configs
from context_bins.contract.graphs import SLIDING, CachePort, Graph, Pipeline
from context_bins.contract.tensors import Array, Encoding, TensorSpec
from context_bins.findings import QnnRunnerError
from parity import policy
from parity.history.fed import KINDS
from parity.measure import relative_error
from qnn_runner.feeds import Step, plan_steps, token_inputs
from qnn_runner.genie.state import WITHOUT_GENIE, CacheForm, GenieState
from qnn_runner.trace import TracedCall

_ANOTHER_BUNDLE = "Give the bundle that Genie ran."


@dataclass(frozen=True, eq=False)
class StateTrace:
    state: GenieState
    whole: Bundle  # with one shard
    ids: list[int]  # of the cached tokens, and then the one that was chosen last

    @property
    def prompt_length(self) -> int:
        """Up to the last answer. The state does not say where earlier turns ended."""
        return len(self.ids) - self.state.generated

    def calls(self, layers: int) -> list[TracedCall]:
        """With the keys and values of the first so many layers."""
        prompt = min(self.prompt_length, self.state.tokens)
        steps = plan_steps(self.whole.pipelines, 0, 0, prompt, self.state.tokens - prompt)
        return [self._call(step, layers) for step in steps]

    def _call(self, step: Step, layers: int) -> TracedCall:
        [graph], ids, outputs = step.pipeline.graphs, np.array(self.ids)[step.tokens], {}
        for port in (port for port in graph.cache if port.layer < layers):
            rows = _saved_rows(self.state, port)[:, step.tokens]
            outputs[port.new.name] = port.from_rows(step.padded(rows.swapaxes(0, 1)).swapaxes(0, 1))
        inputs = {spec.name: spec.encode(rows).reshape(spec.shape) for spec, rows in token_inputs(graph, step, ids)}
        return TracedCall(step.index, graph, inputs, outputs, step.rows)


def cache_form(bundle: Bundle) -> CacheForm:
    """Refuses a bundle whose states cannot be read, which is known before Genie runs."""
    graphs = bundle.pipelines[-1].graphs
    ports = [port for graph in graphs for port in graph.cache]
    forms = {((port.past or port.new).dtype, len(port.heads), port.head_size) for port in ports}
    layers = {port.layer for port in ports}
    keys_a_layer = {sum(port.layer == layer and port.kind == "key" for port in ports) for layer in layers}
    unreadable = {
        "a sliding cache": SLIDING in bundle.group_names,
        "layers without a cache of their own": len(layers) < graphs[-1].layers.stop,
        "caches of several shapes or types": len(forms) > 1 or len(keys_a_layer) > 1,
    }
    for what in (what for what, has_it in unreadable.items() if has_it):
        raise QnnRunnerError(f"{bundle.folder} has {what}, and Genie's states cannot be read for that. {WITHOUT_GENIE}")
    forecasts = (genie.dialog.forecast_rows for genie in find_genie_configs(bundle.folder).own)
    [(dtype, _, _)] = forms
    return CacheForm(dtype, keys_a_layer.pop(), next(filter(None, forecasts), 0))


def trace_of(state: GenieState, bundle: Bundle) -> StateTrace:
    _check_sizes(state, bundle)
    pipelines = [Pipeline((_as_one_graph(pipeline, state),)) for pipeline in bundle.pipelines]
    whole = replace(bundle, pipelines=tuple(pipelines))
    first_values = next(port for port in pipelines[0].graphs[0].cache if port.kind == "value")
    ids = _without_repeats(state, first_values.new.decode(_saved_rows(state, first_values)))
    if not 0 <= min(ids) <= max(ids) < bundle.vocabulary:
        raise QnnRunnerError(
            f"{state.folder} holds ids outside the vocabulary of {bundle.vocabulary}. {_ANOTHER_BUNDLE}"
        )
    return StateTrace(state, whole, ids)


def _check_sizes(state: GenieState, bundle: Bundle) -> None:
    graphs = bundle.pipelines[0].graphs
    heads, channels = next(graph.widest_cache for graph in graphs if graph.cache)
    sizes = {"heads": (state.keys.shape[1], heads), "channels a head": (state.keys.shape[3], channels)}
    most = {"layers": (state.layers, graphs[-1].layers.stop), "tokens": (state.tokens, bundle.context)}
    sizes |= {what: (have, min(have, limit)) for what, (have, limit) in most.items()}
    for what, (have, wanted) in sizes.items():
        if have != wanted:
            raise QnnRunnerError(f"{state.folder} has {have} {what}, and the bundle has {wanted}. {_ANOTHER_BUNDLE}")


def _as_one_graph(pipeline: Pipeline, state: GenieState) -> Graph:
    first, last = pipeline.graphs[0], pipeline.graphs[-1]
    layered = next(graph for graph in pipeline.graphs if graph.cache)
    cache = tuple(_as_saved(port, state) for graph in pipeline.graphs for port in graph.cache)
    sides = (first.entry, layered.mask, layered.cos, layered.sin, layered.positions, layered.index)
    return replace(
        first,
        context=pipeline.context,
        layers=range(last.layers.stop),
        inputs=tuple(filter(None, (*sides, *(port.past for port in cache)))),
        outputs=tuple(port.new for port in cache),
        exit=last.exit,
        predicts=True,
        has_final_norm=True,
        groups=layered.groups,
        positions=layered.positions,
        cache=cache,
        widest_cache=layered.widest_cache,
        zeros=(),
        carried_out=(),
        source=None,
        binary=None,
        parts=pipeline.graphs,
    )


def _saved_rows(state: GenieState, port: CachePort) -> Array:
    """[its heads, tokens, D]"""
    return np.asarray((state.keys if port.kind == "key" else state.values)[port.layer, port.heads])


def _as_saved(port: CachePort, state: GenieState) -> CachePort:
    """With the scale that the file gives, and a name that is unique across shards."""
    stored = port.past or port.new
    encoding = stored.encoding
    if encoding and port.layer < state.layers:
        scale = float(state.scales[KINDS.index(port.kind), port.layer, port.heads.start])
        if not 0 < scale < np.inf:
            raise QnnRunnerError(f"{state.folder} gives the scale {scale} for a quantized cache. {_ANOTHER_BUNDLE}")
        encoding = Encoding(scale, encoding.zero_point)

    head = f"_h{port.heads.start}" if len(port.heads) < state.keys.shape[1] else ""

    def named(spec: TensorSpec, side: str) -> TensorSpec:
        return TensorSpec(f"past_{port.kind}_{port.layer}{head}_{side}", spec.shape, state.keys.dtype.name, encoding)

    return replace(port, past=port.past and named(port.past, "in"), new=named(port.new, "out"))


def _without_repeats(state: GenieState, first_values: Array) -> list[int]:
    """Equal ids have equal values in the first layer. An id that repeats without them is where a turn begins."""
    rows: Sequence[Array] = list(first_values.swapaxes(0, 1).reshape(state.tokens, 1, -1))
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
            f"The ids in {state.folder} cannot be paired with its {state.tokens} cached tokens. Save a state after the "
            "first turn."
        )
    return ids
