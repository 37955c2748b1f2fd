"""SpinQuant's R1 and R2. The logits stay the same, and no channel stands out any more."""

from dataclasses import dataclass, field

import onnx
import torch
from torch import Tensor

from context_bins.graph_files.qdq import MOVES
from context_bins.model.rotations import spreading_rotation
from context_bins.system.progress import track
from graph_split.recipe.model import FloatModel

_ROWS = 4096  # that are rotated together


@dataclass(frozen=True)
class Stream:
    """All that touches the residual stream."""

    addends: set[str] = field(default_factory=set)  # the table, matrices and biases; their last axis is the stream's
    norms: dict[str, str] = field(default_factory=dict)  # each gain, with the tensor that its norm gives


def find_stream(model: FloatModel) -> Stream | None:
    """None unless matrices alone write it, and read it through RMS norms. Only those do not mind a rotation."""
    stream, waiting, reached = Stream(), [model.lookup.output[0]], set[str]()
    while waiting:
        if (tensor := waiting.pop()) in reached:
            continue
        reached.add(tensor)
        writer = [model.lookup.input[0]] if tensor == model.lookup.output[0] else model.writer_of(tensor)
        stream.addends.update(writer)
        for node in [*model.readers[tensor], *([] if writer else [model.producers[tensor]])]:
            is_read_by_a_norm = node.op_type == "RMSNormalization" and node.input[0] == tensor
            if is_read_by_a_norm and model.only_products_read(node.output[0]):
                stream.norms[node.input[1]] = node.output[0]
            elif _treats_channels_alike(model, node):
                waiting += [name for name in (*node.input, *node.output) if name not in model.constants]
            else:
                return None
    return stream


def _treats_channels_alike(model: FloatModel, node: onnx.NodeProto) -> bool:
    """A sum of two tensors, or one tensor times a number."""
    known = [model.constants[name] for name in node.input if name in model.constants]
    if node.op_type == "Add":
        return not known
    return node.op_type in ("Mul", "Div") and node.input[1] in model.constants and not known[0].dims


def rotate(model: FloatModel, stream: Stream) -> None:
    rotation = _rotation(model.constants[model.lookup.input[0]].dims[1])
    for name in track(sorted(stream.addends), "Rotating what writes the stream"):
        _rotate_rows(model.weight(name), rotation)
    for name, normed in track(stream.norms.items(), "Rotating what reads it"):
        gain = model.weight(name)
        for reader in model.readers[normed]:
            _rotate_rows(model.weight(reader.input[1]).T, gain[:, None] * rotation)
        gain.fill_(1)
    for port in (port for graph in model.bundle.pipelines[0].graphs for port in graph.cache if port.kind == "value"):
        _rotate_values(model, port.new.name, _rotation(port.head_size))


def _rotate_values(model: FloatModel, values: str, rotation: Tensor) -> None:
    """Where they have a matrix of their own, and attention hands them straight to another."""
    made, mixed = values, model.readers[values][0]
    while model.producers[made].op_type in ("Reshape", "Transpose"):
        made = model.producers[made].input[0]
    while len(after := model.readers[mixed.output[0]]) == 1 and after[0].op_type in ("Add", *MOVES):
        mixed = after[0]
    if model.writer_of(made) and model.only_products_read(mixed.output[0]):
        readers = [model.weight(reader.input[1]).T for reader in after]
        for weight in (*map(model.weight, model.writer_of(made)), *readers):
            for head in weight.split(len(rotation), dim=-1):
                _rotate_rows(head, rotation)


def _rotation(size: int) -> Tensor:
    return torch.from_numpy(spreading_rotation(size)).float()


def _rotate_rows(weight: Tensor, rotation: Tensor) -> None:
    for rows in torch.atleast_2d(weight).split(_ROWS):
        rows.copy_(rows @ rotation)
