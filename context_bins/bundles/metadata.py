"""AI Hub's metadata.json, which gives each file's tensors, and the graph names that it leaves out."""

import re
from dataclasses import replace
from pathlib import Path

import yaml
from pydantic import AliasChoices, AliasPath, BaseModel, Field, PositiveInt

from context_bins.contract.graphs import Binary, Signature
from context_bins.contract.names import graph_kind, shard_number
from context_bins.contract.tensors import Encoding, TensorSpec, checked_encoding, plain_name
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, read_text, validate

DTYPES = re.compile(r"u?int(8|16|32|64)|float(16|32)|bool")
# A string in a binary's table of graphs: its length in four bytes, and a zero after it.
_GRAPH_NAME = re.compile(rb"(.)\0\0\0((?:prompt|token|ar\d+)(?:_[a-z]+\d+)*_\d+_of_\d+\w*)(?=\0)", re.DOTALL)
_TABLE_BYTES = 16 << 20  # the table is at the start of the file


class _MetadataTensor(BaseModel):
    shape: list[PositiveInt]
    dtype: str = Field(pattern=f"^({DTYPES.pattern})$")
    quantization_parameters: dict[str, float] | None = None

    def spec(self, name: str, path: Path) -> TensorSpec:
        encoding: Encoding | None = None
        if (given := self.quantization_parameters) and not self.dtype.startswith("float"):
            zero = int(given.get("zero_point", -given.get("offset", 0)))
            # Some releases store QNN's negative offset under the name zero_point.
            encoding = checked_encoding(given.get("scale", 0), abs(zero) if self.dtype[0] == "u" else zero, name, path)
        return TensorSpec(plain_name(name), tuple(self.shape), self.dtype, encoding)


class _MetadataGraph(BaseModel):
    inputs: dict[str, _MetadataTensor] = {}  # a link job may leave these empty
    outputs: dict[str, _MetadataTensor] = {}


class _Pictures(BaseModel):
    image_width: PositiveInt
    image_height: PositiveInt


class _Metadata(BaseModel):
    graphs: dict[str, _MetadataGraph] = Field(default={}, validation_alias=AliasChoices("model_files", "components"))
    precision: str | None = None
    compiler: str | None = Field(default=None, validation_alias=AliasPath("tool_versions", "qairt"))
    pictures: _Pictures | None = Field(default=None, validation_alias=AliasPath("genie", "vision_preprocessing"))


def read_metadata(folder: Path) -> tuple[Path, _Metadata]:
    if (path := folder / "metadata.json").exists():
        return path, read_json(path, _Metadata)
    if not (path := folder / "metadata.yaml").exists():
        return path, _Metadata()
    try:
        return path, validate(yaml.safe_load(read_text(path)), _Metadata, path)
    except (yaml.YAMLError, RecursionError) as error:
        raise QnnRunnerError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Copy it again.") from error


def graph_names_in(path: Path) -> list[str]:
    """Those that are named as AI Hub does it. The table is written from its end."""
    with path.open("rb") as file:
        found = _GRAPH_NAME.findall(file.read(_TABLE_BYTES))
    return list(dict.fromkeys(name.decode() for length, name in found if length[0] == len(name)))[::-1]


def from_metadata(path: Path) -> list[Signature]:
    file, metadata = read_metadata(path.parent)
    graphs = {key: graph for key, graph in metadata.graphs.items() if graph.inputs and graph.outputs}
    by_file = [key for key in graphs if key.lower() in (path.name.lower(), path.stem.lower())]
    number, kind = shard_number(path.stem), graph_kind(path.stem)
    keys = by_file or [key for key in graphs if shard_number(key) == number and kind in (None, graph_kind(key))]
    held = graph_names_in(path) if keys else []

    def described(key: str, name: str, count: int) -> Signature:
        sides = graphs[key].inputs, graphs[key].outputs
        inputs, outputs = (tuple(tensor.spec(each, file) for each, tensor in side.items()) for side in sides)
        index = held.index(name) if name in held else keys.index(key)
        return Signature(
            path, inputs, outputs, binary=Binary(path, name, index, count, count > 1, None, metadata.compiler)
        )

    if not by_file or (kind and len(held) < 2):
        names = [next((name for name in held if by_file or name.startswith(key)), key) for key in keys]
        return [described(key, name, len(held or keys)) for key, name in zip(keys, names, strict=True)]
    # One entry stands for all of a linked file's graphs, with the shapes of just one.
    return [replace(described(by_file[0], name, len(held) or 2), stands_for_many=True) for name in held or [""]]
