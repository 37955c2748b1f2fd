"""The signatures of context binaries, from the files themselves or from whatever else describes them."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from pydantic import AliasPath, BaseModel, ConfigDict, Field, PositiveInt, model_validator
from pydantic.alias_generators import to_camel

from context_bins.bundles.metadata import DTYPES, from_metadata, read_metadata
from context_bins.contract.graphs import Binary, Graph, Signature
from context_bins.contract.tensors import TensorSpec, checked_encoding
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.nodes import attributes_of
from context_bins.model.config import is_genie_config
from context_bins.runtimes.adaptor import INSTALL, own_description
from context_bins.runtimes.sdk import sdk_folder
from context_bins.system.files import inside, read_json, require_file, validate

UTILITY = "qnn-context-binary-utility"

_QNN_TYPES = {
    "UFIXED_POINT": "uint",
    "SFIXED_POINT": "int",
    "FIXED_POINT": "int",
    "UINT": "uint",
    "INT": "int",
    "FLOAT": "float",
    "BOOL": "uint",
}


class Undescribed(QnnRunnerError):
    """Nothing here can say what tensors a binary has."""


def describe_binary(path: Path, sdk: Path | None = None) -> list[Signature]:
    """From JSON beside the file, the SDK's utility, the file itself or AI Hub's metadata, in that order."""
    require_file(path)
    if beside := description_file(path):
        return _from_utility_json(path, beside)
    failures = []
    for describe in (partial(_from_utility, sdk=sdk), as_it_says_itself):
        try:
            if signatures := describe(path):
                return signatures
        except QnnRunnerError as error:  # a reader that is older than the file cannot read it
            failures.append(str(error))
    if signatures := from_metadata(path):
        return signatures
    command = shlex.join([UTILITY, "--context_binary", str(path), "--json_file", str(path.with_suffix(".json"))])
    raise Undescribed(
        " ".join(failures)
        or f"Nothing describes the tensors of {path}. On x86 Linux, run `{INSTALL}`, and it can do so itself. Or give "
        f"your QAIRT SDK with --sdk or QNN_SDK_ROOT, or run this from it for each binary: {command}"
    )


def as_it_says_itself(path: Path) -> list[Signature]:
    """It does not say its chip or its compiler, nor that its graphs share weights: several are taken to."""
    if (description := own_description(path)) is None:
        return []
    compiler = {"buildId": read_metadata(path.parent)[1].compiler}
    return _signatures(path, validate(description | compiler, _Context, path), path)


def description_file(binary: Path) -> Path | None:
    names = binary.with_suffix(".json"), binary.with_name(f"{binary.name}.json")
    return next((path for path in names if path.exists() and not is_genie_config(path)), None)


def description_of(graphs: Sequence[Graph], compiler: str) -> dict[str, Any]:
    """Of the graphs of one file: those keys of the utility's JSON that are read here."""

    def tensor(spec: TensorSpec) -> dict[str, Any]:
        kind, bits = spec.dtype.rstrip("0123456789").upper(), 8 * np.dtype(spec.dtype).itemsize
        described: dict[str, Any] = {"name": spec.name, "dimensions": spec.shape}
        if spec.encoding:
            kind = "UFIXED_POINT" if kind == "UINT" else "SFIXED_POINT"
            encoding = {"scale": spec.encoding.scale, "offset": -spec.encoding.zero_point}
            described["quantizeParams"] = {"scaleOffset": encoding}
        return {"info": described | {"dataType": f"QNN_DATATYPE_{kind}_{bits}"}}

    def of_a_graph(graph: Graph, binary: Binary) -> dict[str, Any]:
        sides = {"graphInputs": [*map(tensor, graph.inputs)], "graphOutputs": [*map(tensor, graph.outputs)]}
        return {"info": {"graphName": binary.graph_name} | sides}

    binaries = [graph.binary for graph in graphs if graph.binary]
    described = [*map(of_a_graph, graphs, binaries)]
    return {"info": {"buildId": f"v{compiler}", "socModel": binaries[0].soc_model, "graphs": described}}


def is_a_plain_wrapper(model: onnx.ModelProto) -> bool:
    """One EPContext node that stands for a graph of a binary beside it, and nothing else."""
    nodes = [node for node in model.graph.node if node.op_type not in ("QuantizeLinear", "DequantizeLinear")]
    if [node.op_type for node in nodes] != ["EPContext"]:
        return False
    return "ep_cache_context" in attributes_of(nodes[0]) and not attributes_of(nodes[0]).get("embed_mode", 1)


def wrapped_binaries(wrapper: Signature, model: onnx.ModelProto) -> list[Signature]:
    """The graph behind a plain wrapper."""
    nodes = [node for node in model.graph.node if node.op_type == "EPContext"]
    attributes = attributes_of(nodes[0])
    path = require_file(inside(wrapper.path.parent, attributes["ep_cache_context"].decode(), wrapper.path))
    # A wrapper with native edges does not hold their encodings, so only a description can supply them.
    if len(model.graph.node) > 1 or any(spec.dtype.startswith("uint") for spec in (*wrapper.inputs, *wrapper.outputs)):
        return []
    version = attributes.get("ep_sdk_version", b"").decode() or None
    return [Signature(path, wrapper.inputs, wrapper.outputs, binary=Binary(path, nodes[0].name, compiler=version))]


class _Record(BaseModel):
    """The utility wraps most records as {"version": ..., "info": {...}}."""

    model_config = ConfigDict(alias_generator=to_camel)

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, data: Any) -> Any:
        return data["info"] if isinstance(data, dict) and isinstance(data.get("info"), dict) else data


class _Tensor(_Record):
    name: str
    dimensions: list[PositiveInt]
    data_type: str
    data_format: str = ""
    scale: float | None = Field(None, validation_alias=AliasPath("quantizeParams", "scaleOffset", "scale"))
    offset: int = Field(0, validation_alias=AliasPath("quantizeParams", "scaleOffset", "offset"))

    def spec(self, path: Path) -> TensorSpec:
        kind, _, bits = self.data_type.removeprefix("QNN_DATATYPE_").rpartition("_")
        if not DTYPES.fullmatch(dtype := _QNN_TYPES.get(kind, "") + bits) or "HMX" in self.data_format:
            raise QnnRunnerError(
                f"{path}: `{self.name}` is {self.data_type} {self.data_format}, which is not supported. "
                "Use binaries with plain row-major integer or float tensors."
            )
        encoded = self.scale is not None and "FIXED" in kind
        encoding = checked_encoding(self.scale or 0, -self.offset, self.name, path) if encoded else None
        return TensorSpec(self.name, tuple(self.dimensions), dtype, encoding)


class _Graph(_Record):
    graph_name: str
    graph_inputs: list[_Tensor]
    graph_outputs: list[_Tensor]
    shared: int | None = Field(None, validation_alias=AliasPath("graphBlobInfoV2", "sharedWeightsSize"))


class _Context(_Record):
    build_id: str | None = None
    soc_model: int | None = None
    graphs: list[_Graph] = Field(min_length=1)


def _from_utility_json(path: Path, description: Path) -> list[Signature]:
    return _signatures(path, read_json(description, _Context), description)


def _signatures(path: Path, context: _Context, description: Path) -> list[Signature]:
    shared = len(context.graphs) > 1 and any(graph.shared != 0 for graph in context.graphs)
    return [
        Signature(
            path,
            tuple(tensor.spec(description) for tensor in graph.graph_inputs),
            tuple(tensor.spec(description) for tensor in graph.graph_outputs),
            binary=Binary(
                path, graph.graph_name, index, len(context.graphs), shared, context.soc_model or None, context.build_id
            ),
        )
        for index, graph in enumerate(context.graphs)
    ]


def _from_utility(path: Path, sdk: Path | None) -> list[Signature]:
    roots = [root] if (root := sdk_folder(sdk)) else []
    hosts = ("x86_64-linux-clang", "aarch64-windows-msvc", "x86_64-windows-msvc")
    search = os.pathsep.join(
        [*(str(root / "bin" / host) for root in roots for host in hosts), os.environ.get("PATH", "")]
    )
    if (utility := shutil.which(UTILITY, path=search)) is None:
        return []
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "description.json"
        command = [utility, "--context_binary", str(path.absolute()), "--json_file", str(out)]
        try:
            result = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=600
            )
        except subprocess.TimeoutExpired as error:
            raise QnnRunnerError(f"{UTILITY} hung on {path}. Check that the file is whole.") from error
        if result.returncode or not out.exists():
            said = " ".join((result.stderr or result.stdout).split())[-300:]
            raise QnnRunnerError(f"{UTILITY} failed on {path}: {said} Use an SDK at least as new as the binary.")
        return _from_utility_json(path, out)
