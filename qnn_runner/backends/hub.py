"""A device hosted by Qualcomm AI Hub. A job takes minutes, so calls are gathered into as few as can be."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from context_bins.compiling import qnn
from context_bins.compiling.binaries import graph_name
from context_bins.compiling.hub import Confirm, Hub, binary_upload, dataset_upload
from context_bins.compiling.hub_compiler import described, paired
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array, TensorSpec, plain_name
from context_bins.findings import QnnRunnerError
from qnn_runner.backends.host import HostBackend
from qnn_runner.backends.protocol import Call, Slice, independent_batches
from qnn_runner.cache import conversion

MAX_JOB_BYTES = 1_900_000_000  # the service takes 2 GB of data for one job


@dataclass(frozen=True)
class _Hosted:
    """A graph as the service has it, which may be in other types and encodings than ours."""

    model: Any
    name: str  # empty where its file holds no other
    inputs: Sequence[TensorSpec]  # in its order
    outputs: Sequence[TensorSpec]
    version: str | None  # of the QAIRT that made it


class HubBackend(HostBackend):
    """`run` starts jobs and returns. They are waited for when a buffer is next touched, so they run side by side.

    ONNX graphs are compiled on AI Hub for the device. `confirm` is asked before anything is uploaded, and
    `options` are added to its jobs.
    """

    precision = "float16"

    def __init__(self, device: str, confirm: Confirm, options: Sequence[str] = ()) -> None:
        super().__init__()
        self.name, self._hub = device, Hub(confirm, options)
        self._device = self._hub.device(device)
        self._models: dict[Graph, _Hosted] = {}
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
        hub, binaries = self._hub, {graph: graph.binary for graph in graphs if graph.binary}
        for binary in (binary for binary in binaries.values() if binary.program):
            raise QnnRunnerError(f"{binary.program} cannot be run on AI Hub from here. Use --backend htp or adb.")
        names = {graph: qnn.require_name(each) if each.graph_count > 1 else "" for graph, each in binaries.items()}
        uploaded = hub.upload([*map(binary_upload, binaries.values())])
        for (graph, binary), model in zip(binaries.items(), uploaded, strict=True):
            # The service knows the order of the inputs, which AI Hub's metadata need not keep.
            own = {name: specs for name, specs in hub.specs(model).items() if names[graph] in ("", name)}
            entry = described(graph, "", binary.path.name, own) if own else graph
            self._models[graph] = _Hosted(model, names[graph], entry.inputs, entry.outputs, binary.compiler)
        named = [{graph_name(graph, graph.shard): graph} for graph in graphs if not graph.binary]
        for group, linking in zip(named, hub.compile(named, self._device), strict=True):
            [(name, graph)], model = group.items(), hub.result(linking.job, lambda job: job.get_target_model())
            entry = described(graph, name, name, hub.linked_specs(linking, model))
            self._models[graph] = _Hosted(model, "", entry.inputs, entry.outputs, hub.version(model))

    def _start(self, batches: Sequence[Sequence[Call]]) -> None:
        parts = [part for batch in batches for part in _within_the_cap(batch)]
        uploads = [dataset_upload(f"inputs of {part[0].graph.label}", self._entries(part)) for part in parts]
        for part, dataset in zip(parts, self._hub.upload(uploads), strict=True):
            hosted = self._models[part[0].graph]
            options = [f"--qnn_options context_enable_graphs={hosted.name}"] if hosted.name else []
            arguments = {"model": hosted.model, "device": self._device, "inputs": dataset, "profile": False}
            self._pending.append((self._hub.submit("inference", options, hosted.version, **arguments), part))

    def _entries(self, calls: Sequence[Call]) -> dict[str, list[Array]]:
        graph, entries = calls[0].graph, {}
        ours = {plain_name(spec.name): spec for spec in graph.inputs}
        for theirs in self._models[graph].inputs:
            spec = ours[plain_name(theirs.name)]
            entries[theirs.name] = [_converted(self._buffers[call.buffers[spec.name]], spec, theirs) for call in calls]
        return entries

    def _collect(self) -> None:
        pending, self._pending = self._pending, []
        for job, calls in pending:
            results: Mapping[str, list[Array]] = self._hub.result(job, lambda job: job.download_output_data())
            graph, hosted = calls[0].graph, {spec.name: spec for spec in self._models[calls[0].graph].outputs}
            names, described_as = paired(graph.outputs, list(results)), paired(graph.outputs, list(hosted))
            for spec in graph.outputs:
                arrays = results.get(names.get(spec.name, ""), [])
                if [np.size(array) for array in arrays] != [spec.size] * len(calls):
                    raise QnnRunnerError(
                        f"The job {job.url} gave {', '.join(list(results)[:4])}, with nothing that fits "
                        f"`{spec.name}`. Compile again with --via hub."
                    )
                theirs = hosted.get(described_as.get(spec.name, ""), spec)
                for call, array in zip(calls, arrays, strict=True):
                    is_decoded = array.dtype.kind == "f"
                    native = spec.encode(array) if is_decoded else _converted(array, theirs, spec)
                    self._buffers[call.buffers[spec.name]][...] = native.reshape(spec.shape)


def _converted(native: Array, sent: TensorSpec, wanted: TensorSpec) -> Array:
    convert = conversion(sent, wanted)
    return convert(native) if convert else native


def _within_the_cap(calls: Sequence[Call]) -> list[Sequence[Call]]:
    """Outputs may come back as float32."""
    graph = calls[0].graph
    size = max(sum(spec.nbytes for spec in graph.inputs), sum(4 * spec.size for spec in graph.outputs))
    count = max(MAX_JOB_BYTES // size, 1)
    return [calls[first : first + count] for first in range(0, len(calls), count)]
