"""A device hosted by Qualcomm AI Hub. A job takes minutes, so calls are gathered into as few as can be."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from context_bins.compiling.binaries import graph_name
from context_bins.compiling.hub import Confirm, Hub, binary_upload, dataset_upload
from context_bins.compiling.hub_compiler import described, paired
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec, plain_name
from context_bins.findings import QnnRunnerError
from qnn_runner.backends.host import HostBackend
from qnn_runner.backends.protocol import Call, Slice, independent_batches


class HubBackend(HostBackend):
    """`run` starts jobs and returns. They are waited for when a buffer is next touched, so they run side by side.

    ONNX graphs are compiled on AI Hub for the device. `confirm` is asked before anything is uploaded.
    """

    precision = "float16"

    def __init__(self, device: str, confirm: Confirm) -> None:
        super().__init__()
        self.name, self._hub = device, Hub(confirm)
        self._device = self._hub.device(device)
        self._models: dict[Graph, tuple[Any, str, list[str]]] = {}  # handle, graph name, order of the inputs
        self._pending: list[tuple[Any, Sequence[Call]]] = []

    def allocate(self, buffer: str, spec: TensorSpec) -> None:
        self._collect()
        super().allocate(buffer, spec)

    def write(self, target: Slice, data: Array) -> None:
        self._collect()
        super().write(target, data)

    def copy(self, source: Slice, target: Slice) -> None:
        self._collect()
        super().copy(source, target)

    def read(self, source: Slice) -> Array:
        self._collect()
        return super().read(source)

    def run(self, calls: Sequence[Call]) -> None:
        self._collect()
        self._prepare([graph for graph in dict.fromkeys(call.graph for call in calls) if graph not in self._models])
        wave: list[list[Call]] = []
        for batch in independent_batches(calls):
            written = {call.buffers[spec.name] for each in wave for call in each for spec in call.graph.outputs}
            if any(not written.isdisjoint(call.buffers.values()) for call in batch):
                self._start(wave)
                self._collect()
                wave = []
            wave.append(batch)
        self._start(wave)

    def unload(self) -> None:
        self._collect()

    def close(self) -> None:
        self._pending.clear()
        super().close()

    def _prepare(self, graphs: Sequence[Graph]) -> None:
        binaries = {graph: graph.binary for graph in graphs if graph.binary}
        for (graph, binary), model in zip(
            binaries.items(), self._hub.upload([*map(binary_upload, binaries.values())]), strict=True
        ):
            self._models[graph] = (
                model,
                binary.graph_name if binary.graph_count > 1 else "",
                [spec.name for spec in graph.inputs],
            )
        named = {graph_name(graph, graph.shard): graph for graph in graphs if not graph.binary}
        for (name, graph), job in zip(
            named.items(),
            self._hub.compile([{name: graph} for name, graph in named.items()], self._device),
            strict=True,
        ):
            model = self._hub.result(job, lambda job: job.get_target_model())
            self._models[graph] = (
                model,
                "",
                [spec.name for spec in described(graph, name, name, self._hub.specs(model)).inputs],
            )

    def _start(self, batches: Sequence[Sequence[Call]]) -> None:
        uploads = [dataset_upload(f"inputs of {batch[0].graph.label}", self._entries(batch)) for batch in batches]
        for batch, dataset in zip(batches, self._hub.upload(uploads), strict=True):
            model, name, _ = self._models[batch[0].graph]
            options = f"--qnn_options context_enable_graphs={name}" if name else ""
            job = self._hub.submit(
                "inference", model=model, device=self._device, inputs=dataset, options=options, profile=False
            )
            self._pending.append((job, batch))

    def _entries(self, calls: Sequence[Call]) -> dict[str, list[Array]]:
        graph = calls[0].graph
        ours = {plain_name(spec.name): spec.name for spec in graph.inputs}
        return {
            name: [self._buffers[call.buffers[ours[plain_name(name)]]] for call in calls]
            for name in self._models[graph][2]
        }

    def _collect(self) -> None:
        pending, self._pending = self._pending, []
        for job, calls in pending:
            results: Mapping[str, list[Array]] = self._hub.result(job, lambda job: job.download_output_data())
            names = paired(calls[0].graph.outputs, list(results))
            for spec in calls[0].graph.outputs:
                arrays = results.get(names.get(spec.name, ""), [])
                if [np.size(array) for array in arrays] != [spec.size] * len(calls):
                    raise QnnRunnerError(
                        f"The job {job.url} gave {', '.join(list(results)[:4])}, with nothing that fits "
                        f"`{spec.name}`. Compile again with --via hub."
                    )
                for call, array in zip(calls, arrays, strict=True):
                    native = spec.encode(array) if array.dtype.kind == "f" else array  # it may come dequantized
                    self._buffers[call.buffers[spec.name]][...] = native.reshape(spec.shape)
