"""The signatures of context binaries, which cannot be read from the files without Qualcomm's SDK."""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import yaml
from onnx import helper
from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PositiveInt, model_validator
from pydantic.alias_generators import to_camel

from context_bins.contract.graphs import Binary, Signature
from context_bins.contract.tensors import Encoding, TensorSpec, checked_encoding, plain_name
from context_bins.findings import QnnRunnerError
from context_bins.system.files import inside, read_json, read_text, require_file, validate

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
_DTYPES = re.compile(r"u?int(8|16|32|64)|float(16|32)|bool")
_SHARD_NUMBERS = (
    r"(\d+)[_\- ]?of[_\- ]?\d+",
    r"(?:part|shard|split|sha|processor|generator|prompt|token|(?<![a-z])pp|(?<![a-z])tg)[_\- ]?(\d+)(?![\db])",
)


def shard_number(name: str) -> int | None:
    numbers = next((found for pattern in _SHARD_NUMBERS if (found := re.findall(pattern, name.lower()))), None)
    return int(numbers[-1]) if numbers else None


def describe_binary(path: Path) -> list[Signature]:
    """From JSON beside the file, AI Hub's metadata or the SDK's utility, in that order. Empty if none is there."""
    require_file(path)
    for beside in (path.with_suffix(".json"), path.with_name(f"{path.name}.json")):
        if beside.exists():
            return _from_utility_json(path, beside)
    return _from_metadata(path) or _from_utility(path)


def undescribed(path: Path) -> QnnRunnerError:
    command = shlex.join([UTILITY, "--context_binary", str(path), "--json_file", str(path.with_suffix(".json"))])
    return QnnRunnerError(
        f"Nothing describes the tensors of {path}. Set QNN_SDK_ROOT to your QAIRT SDK, or run this from it "
        f"for each binary: {command}"
    )


def wrapped_binaries(wrapper: Signature, model: onnx.ModelProto) -> list[Signature]:
    """The graph behind an ONNX Runtime EPContext wrapper."""
    nodes = [node for node in model.graph.node if node.op_type == "EPContext"]
    if not nodes:
        return []
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in nodes[0].attribute}
    on_cpu = {node.op_type for node in model.graph.node} - {"EPContext", "QuantizeLinear", "DequantizeLinear"}
    if attributes.get("embed_mode", 1) or len(nodes) > 1 or on_cpu or "ep_cache_context" not in attributes:
        raise QnnRunnerError(
            f"{wrapper.path} embeds its context or runs in part on the CPU. Compile it with "
            "ep.context_embed_mode 0 and session.disable_cpu_ep_fallback 1."
        )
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
        if not _DTYPES.fullmatch(dtype := _QNN_TYPES.get(kind, "") + bits) or "HMX" in self.data_format:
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
    context = read_json(description, _Context)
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


def _from_utility(path: Path) -> list[Signature]:
    roots = [Path(os.environ[name]) for name in ("QNN_SDK_ROOT", "QAIRT_SDK_ROOT") if os.environ.get(name)]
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


class _MetadataTensor(BaseModel):
    shape: list[PositiveInt]
    dtype: str = Field(pattern=f"^({_DTYPES.pattern})$")
    quantization_parameters: dict[str, float] | None = None

    def spec(self, name: str, path: Path) -> TensorSpec:
        encoding: Encoding | None = None
        if (given := self.quantization_parameters) and not self.dtype.startswith("float"):
            zero = int(given.get("zero_point", -given.get("offset", 0)))
            # Some releases store QNN's negative offset under the name zero_point.
            encoding = checked_encoding(given.get("scale", 0), abs(zero) if self.dtype[0] == "u" else zero, name, path)
        return TensorSpec(plain_name(name), tuple(self.shape), self.dtype, encoding)


class _MetadataGraph(BaseModel):
    inputs: dict[str, _MetadataTensor]
    outputs: dict[str, _MetadataTensor]


class _Metadata(BaseModel):
    graphs: dict[str, _MetadataGraph] = Field(default={}, validation_alias=AliasChoices("model_files", "components"))
    precision: str | None = None
    compiler: str | None = Field(default=None, validation_alias=AliasPath("tool_versions", "qairt"))


def read_metadata(folder: Path) -> tuple[Path, _Metadata]:
    if (path := folder / "metadata.json").exists():
        return path, read_json(path, _Metadata)
    if not (path := folder / "metadata.yaml").exists():
        return path, _Metadata()
    try:
        return path, validate(yaml.safe_load(read_text(path)), _Metadata, path)
    except (yaml.YAMLError, RecursionError) as error:
        raise QnnRunnerError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Copy it again.") from error


def _kind(name: str) -> str | None:
    found = re.search(r"(token|(?<![a-z])tg(?![a-z])|ar1(?!\d))|prompt|(?<![a-z])pp(?![a-z])|ar\d+", name.lower())
    return None if found is None else "token" if found[1] else "prompt"


def _from_metadata(path: Path) -> list[Signature]:
    file, metadata = read_metadata(path.parent)
    by_file = [key for key in metadata.graphs if key.lower() in (path.name.lower(), path.stem.lower())]
    number, kind = shard_number(path.stem), _kind(path.stem)
    keys = by_file or [key for key in metadata.graphs if shard_number(key) == number and kind in (None, _kind(key))]
    signatures = []
    for index, key in enumerate(keys):
        graph = metadata.graphs[key]
        inputs, outputs = (
            tuple(t.spec(name, file) for name, t in side.items()) for side in (graph.inputs, graph.outputs)
        )
        binary = Binary(path, key, index, len(keys), len(keys) > 1, compiler=metadata.compiler)
        signatures.append(Signature(path, inputs, outputs, binary=binary))
    if by_file and kind is None:  # one entry stands for all of a linked file's graphs, with the shapes of just one
        linked = Binary(path, "", graph_count=2, shares_weights=True, compiler=metadata.compiler)
        return [replace(signatures[0], binary=linked, stands_for_many=True)]
    return signatures
