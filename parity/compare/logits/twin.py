"""The shards as their own twin: an app's ids through the same graphs, behind our host or a faulty one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log, track
from parity.compare.logits.hosts import FaultyHost, HostCall
from parity.compare.logits.replay import Replay
from parity.history.fed import cache_shape, stacked_ports
from parity.history.reading import ConversationView
from parity.reference.model import Reference
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.feeds import BLOCKED, attention_inputs
from qnn_runner.scheduler import Scheduler


def twin_logits(sequence: ConversationView, tokens: Array) -> Array | None:
    """[tokens, vocabulary], or None if the shards cannot run here."""
    if not all(graph.source for graph in sequence.bundle.graphs):
        return None
    try:
        with OrtBackend() as backend:
            logits = _replayed(Scheduler(sequence.bundle, backend), sequence, tokens)
    except QnnRunnerError as error:
        log.info("The shards cannot be run here beside the dump: %s", error)
        return None
    return np.stack(logits) if len(logits) == len(tokens) else None


def _replayed(scheduler: Scheduler, sequence: ConversationView, tokens: Array) -> list[Array]:
    conversation, logits = sequence.conversation, []
    for step in track(conversation.steps, "Running the shards on the same ids"):
        ids = conversation.ids[step.tokens].tolist()
        in_chunks = len(ids) if step.pipeline.width > 1 else 0
        *_, rows = scheduler.replay(ids[:in_chunks], ids[in_chunks:], by_shard=False)
        logits += list(rows[np.isin(step.tokens[-len(rows) :], tokens)])
    return logits


def takes_any_host(reference: Reference, sequence: ConversationView) -> bool:
    """Whether all that the graphs take is in a `HostCall`, and they give every row."""

    def is_plain(graph: Graph) -> bool:
        has_tables = graph.cos is not None or not graph.cache
        takes_more = graph.lookups or graph.zeros or graph.carried_in or len(graph.groups) > 1
        return has_tables and not takes_more and graph.exit_rows == graph.width

    return not any(reference.windows) and all(map(is_plain, sequence.bundle.graphs))


@contextmanager
def behind_faulty_hosts(
    reference: Reference, sequence: ConversationView
) -> Iterator[Callable[[FaultyHost, Array], Array]]:
    """Gives a function from a host and some tokens to their logits. A gross mistake drives quantized graphs out of
    their ranges, where only they themselves show what it does."""

    def logits(host: FaultyHost, tokens: Array) -> Array:
        replay = _ShardReplay(reference, sequence, host, backend)
        steps = [step for step in sequence.conversation.steps if step.start <= tokens[-1]]
        with np.errstate(all="ignore"):
            return np.concatenate([replay.advance(step)[host][np.isin(step.tokens, tokens)] for step in steps])

    with OrtBackend() as backend:
        backend.prepare(sequence.bundle.graphs)
        yield logits


class _ShardReplay(Replay):
    """Its last shard gives logits."""

    def __init__(self, reference: Reference, sequence: ConversationView, host: FaultyHost, backend: Backend) -> None:
        super().__init__(reference, sequence, (), [host])
        self._backend = backend

    def _run(self, calls: Sequence[HostCall]) -> tuple[Array, Array]:
        [call] = calls
        graph = call.graph
        rows = np.array(call.step.rows if len(call.entry) < graph.width else range(graph.width))
        outputs = run_alone(self._backend, graph, _native_inputs(call, rows))
        cache = np.zeros(cache_shape(graph, len(rows)), np.float32)
        for port, at in stacked_ports(graph):
            cache[at] = port.to_rows(port.new.decode(outputs[port.new.name]))[:, rows]
        return graph.exit.decode(outputs[graph.exit.name]).reshape(1, graph.width, -1)[:, rows], cache[None]


def _native_inputs(call: HostCall, rows: Array) -> dict[str, Array]:
    """`rows` are where the call's own stand in the graph's width. Any others are pads that see themselves."""
    graph, (opened, blocked) = call.graph, call.levels or (0, BLOCKED)

    def padded(values: Array) -> Array:
        whole = np.zeros((graph.width, *values.shape[1:]), values.dtype)
        whole[rows] = values
        return whole

    is_open = np.eye(graph.width, graph.columns, graph.slots, dtype=bool)
    is_open[np.ix_(rows, np.append(np.arange(graph.slots), graph.slots + rows))] = call.opened
    inputs = [(graph.entry, padded(call.entry))]
    inputs += attention_inputs(graph, np.where(is_open, np.float32(opened), np.float32(blocked)), call.step.start)
    if graph.cos and graph.sin:
        inputs += zip((graph.cos, graph.sin), map(padded, call.tables(call.positions)), strict=True)
    past = {layer: call.past(layer, np.arange(graph.slots)) for layer in graph.layers}
    for port, (_, kind, heads) in stacked_ports(graph):
        inputs += [(port.past, port.from_rows(past[port.layer][kind, heads]))] if port.past else []
    return {spec.name: spec.encode(values).reshape(spec.shape) for spec, values in inputs}
