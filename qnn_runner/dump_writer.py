"""`run --record`: known-good inputs and outputs of every call, and the host contract in words."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import kept_inputs
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.system.files import write_json
from context_bins.system.limits import check_space
from context_bins.system.progress import track
from qnn_runner.backends.protocol import Backend, Call
from qnn_runner.dump_files import file_stem
from qnn_runner.dump_reader import CONTRACT_PAGE, DUMP_FORMAT, DUMP_INFO
from qnn_runner.host_code.contract_page import contract_page
from qnn_runner.host_code.qnn_dump import DumpFile
from qnn_runner.trace import Recorder, Trace, TracedCall


def write_dump(
    trace: Trace, bundle: Bundle, folder: Path, keeps: Callable[[int], bool] = lambda _: True, cache_inputs: bool = True
) -> None:
    """`keeps` chooses steps by number."""
    calls = [call for call in trace if keeps(call.step)]
    files = [file for number, call in enumerate(calls, 1) for file in _files(call, number, cache_inputs)]
    check_space(
        folder, sum(spec.nbytes for _, spec, _ in files), "Record less with --record-steps or --no-cache-inputs."
    )
    for place, spec, tensors in track(files, "Writing the dump"):
        (folder / place).mkdir(parents=True, exist_ok=True)
        tensors[spec.name].tofile(folder / place / f"{file_stem(spec)}.raw")
    steps = {
        call.step: {"graph": call.graph.kind, "real_rows": call.rows and [call.rows[0], call.rows[-1]]}
        for call in calls
        if call.graph.shard
    }
    write_json(folder / DUMP_INFO, {"format": DUMP_FORMAT, "steps": steps})
    (folder / CONTRACT_PAGE).write_text(contract_page(bundle), encoding="utf-8")


class StreamRecorder(Recorder):
    """Appends each call to a dump in one file as soon as it has run."""

    def __init__(self, backend: Backend, file: BinaryIO, keeps: Callable[[int], bool], cache_inputs: bool) -> None:
        super().__init__(backend)
        self._dump, self._keeps, self._cache_inputs = DumpFile(file), keeps, cache_inputs

    def run(self, calls: Sequence[Call]) -> None:
        super().run(calls)
        for call in (call for call in self.trace if self._keeps(call.step)):
            for side, spec, tensors in _tensors(call, self._cache_inputs):
                self._dump.append(call.step, call.graph.shard, side, spec.name, tensors[spec.name])
        self.trace.clear()


def _files(call: TracedCall, number: int, cache_inputs: bool) -> Iterator[tuple[str, TensorSpec, Mapping[str, Array]]]:
    part = f"shard_{call.graph.shard}" if call.graph.shard else f"encoder_{number}"
    return (
        (f"step_{call.step:04}/{part}/{side}", spec, tensors) for side, spec, tensors in _tensors(call, cache_inputs)
    )


def _tensors(call: TracedCall, cache_inputs: bool) -> Iterator[tuple[str, TensorSpec, Mapping[str, Array]]]:
    left_out = set() if cache_inputs else set(kept_inputs(call.graph))
    for side, specs, tensors in (("in", call.graph.inputs, call.inputs), ("out", call.graph.outputs, call.outputs)):
        yield from ((side, spec, tensors) for spec in specs if spec not in left_out)
