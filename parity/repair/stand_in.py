"""PyTorch in place of some shards."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from torch import nn

from context_bins.contract.graphs import GroupName
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from parity.compare.inputs.states import fed_state
from parity.history.fed import fed_ids, fed_mask, fed_past, fed_rows, in_group, open_columns
from parity.reference.batch import HARD, Batch, States, Tap, exit_tap
from parity.reference.forward import as_fed
from parity.reference.layers import Past, past_of
from parity.reference.model import Reference
from qnn_runner.backends.protocol import Backend, Call, Slice
from qnn_runner.backends.wrapper import BackendWrapper
from qnn_runner.trace import TracedCall


class WithPyTorch(BackendWrapper):
    def __init__(self, backend: Backend, reference: Reference, shards: Collection[int]) -> None:
        super().__init__(backend)
        self._reference, self._shards = reference, shards

    def run(self, calls: Sequence[Call]) -> None:
        for call in calls:
            if call.graph.shard not in self._shards:
                super().run([call])
                continue
            inputs = {spec.name: self.read(Slice(call.buffers[spec.name])) for spec in call.graph.inputs}
            for spec, values in self._outputs(TracedCall(call.step, call.graph, inputs, {}, call.rows)):
                self.write(Slice(call.buffers[spec.name]), spec.encode(values).reshape(spec.shape))

    def _outputs(self, call: TracedCall) -> Iterator[tuple[TensorSpec, Array]]:
        graph = call.graph
        if graph.carried_in or graph.carried_out:
            raise QnnRunnerError(f"PyTorch cannot stand in for shard {graph.shard}: several tensors cross its cuts.")
        pasts: dict[int | None, Past] = {}

        def keeping_the_past(name: str, stage: nn.Module, _: ExitStack) -> None:
            if (layer := self._reference.layer_of(name)) is not None:
                stage.register_forward_pre_hook(
                    lambda _, __, given: pasts.update({layer: past_of(given)}), with_kwargs=True
                )

        taps = as_fed(self._reference, [self._batch(call)], [keeping_the_past] if graph.states else [])
        for state in graph.states:
            yield state.new, pasts[state.layer].new_states[state.kind].numpy(force=True)
        yield graph.exit, taps[exit_tap(graph)][-graph.exit_rows :]
        for port in graph.cache:
            yield port.new, port.from_rows(taps[Tap(port.layer, port.kind)][:, port.heads].swapaxes(0, 1))

    def _batch(self, call: TracedCall) -> Batch:
        graph, rows = call.graph, range(call.graph.width)
        entry = fed_ids(call) if graph.embeds else fed_rows(call, graph.entry)
        positions, rotary = fed_rows(call, graph.positions), self._reference.rotary
        cos, sin = rotary.tables(np.zeros(graph.width) if positions is None else positions[:, 0])
        for group in (group for group in graph.groups if group.cos):
            columns = rotary.columns(group.name)
            cos[:, columns], sin[:, columns] = fed_rows(call, group.cos), fed_rows(call, group.sin)

        def states(layer: int) -> States:
            return {port.kind: np.asarray(fed_state(call, port)) for port in graph.states if port.layer == layer}

        def perfect_mask(group_name: GroupName) -> Array:
            if not graph.groups:
                return np.zeros((graph.width, graph.width), np.float32)
            return np.where(open_columns(np.asarray(fed_mask(in_group(call, group_name)))), np.float32(0), HARD)

        batch = Batch(graph, rows, rows, np.asarray(entry), cos, sin, perfect_mask, lambda at: fed_past(call, layer=at))
        return replace(batch, states=states, counted=call.rows)
