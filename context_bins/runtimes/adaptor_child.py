"""The child process that lists a binary's graphs. It answers with a length and JSON, which is empty on a failure."""

import json
import sys
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

import flatbuffers

from context_bins.system.child import private_stdout

_HTP, _ERRORS_ONLY = 2, 1
_SOC_MODEL, _HEXAGON, _VTCM_MB = 57, 75, 8  # any chip will do, since nothing is compiled or run
_TABLE_BYTES = 16 << 20  # a binary starts with its table of graphs


def _options(libraries: Path) -> bytes:
    """ExecuTorch's `QnnExecuTorchOptions`. Its own writer would import torch."""
    builder = flatbuffers.Builder()

    def table(numbers: dict[int, int], offsets: dict[int, int]) -> int:
        """Fields go by their places in the schema."""
        builder.StartObject(max([0, *numbers, *offsets]) + 1)
        for field, number in numbers.items():
            builder.PrependInt32Slot(field, number, 0)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        return int(builder.EndObject())

    soc_info = table({0: _SOC_MODEL}, {1: table({0: _HEXAGON, 1: _VTCM_MB}, {})})
    backend_options = table({0: _HTP}, {1: table({}, {})})
    library_path, saver_output_dir = builder.CreateString(str(libraries / "libQnnHtp.so")), builder.CreateString("")
    builder.StartVector(4, 0, 4)
    op_packages = table({}, {0: builder.EndVector()})
    log_level, is_from_context_binary = 3, 8
    offsets = {0: soc_info, 1: backend_options, 2: library_path, 10: saver_output_dir, 11: op_packages}
    builder.Finish(table({log_level: _ERRORS_ONLY, is_from_context_binary: True}, offsets))
    return bytes(builder.Output())


def _own_name(name: str, table: bytes) -> str:
    """The module puts "output_" before an output that lacks it. A binary has each name after its length."""
    stored = len(name.encode()).to_bytes(4, "little") + name.encode() + b"\0"
    return name if stored in table else name.removeprefix("output_")


def _tensor(tensor: Any, table: bytes) -> dict[str, Any]:
    described = {
        "name": _own_name(tensor.GetName(), table),
        "dimensions": tensor.GetDims().tolist(),
        "dataType": tensor.GetDataType().name,
    }
    if len(encodings := tensor.GetEncodings().data.tolist()) == 1:
        [(scale, offset)] = encodings
        described["quantizeParams"] = {"scaleOffset": {"scale": scale, "offset": offset}}
    return described


def _graphs(adaptor: Any, options: bytes, binary: Path) -> list[dict[str, Any]]:
    wrapped = bytes(adaptor.QnnManager(options).MakeBinaryInfo(binary.read_bytes()))  # the manager only points at it
    manager, graphs = adaptor.QnnManager(options, wrapped), []
    if manager.InitBackend() != adaptor.Ok or manager.InitContextCache() != adaptor.Ok:
        return []
    table = wrapped[:_TABLE_BYTES]
    for name in manager.GetGraphNames():
        manager.AllocateTensor(name)
        inputs = [_tensor(each, table) for each in manager.GetGraphInputs(name)]
        outputs = [_tensor(each, table) for each in manager.GetGraphOutputs(name)]
        graphs.append({"graphName": name, "graphInputs": inputs, "graphOutputs": outputs})
    return graphs


def main() -> None:
    replies, (module, libraries, binary) = private_stdout(), map(Path, sys.argv[1:])
    loader = ExtensionFileLoader(module.name.partition(".")[0], str(module))
    adaptor = module_from_spec(spec_from_loader(loader.name, loader))  # type: ignore[arg-type]
    loader.exec_module(adaptor)
    answer = json.dumps(_graphs(adaptor, _options(libraries), binary)).encode()
    replies.write(len(answer).to_bytes(4, "little") + answer)
    replies.flush()


if __name__ == "__main__":
    main()
