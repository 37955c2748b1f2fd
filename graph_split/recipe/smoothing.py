"""Moving a factor for each channel into the matrices that read it, so that inputs which matter get finer steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from context_bins.system.progress import track
from graph_split.recipe.model import FloatModel
from graph_split.recipe.sensitivity import Sensitivity

_STRENGTHS = (0, 0.5, 1)  # powers of the factors that would be best if a step followed its weights' mean square
_LARGEST_FACTOR = 8


@dataclass(frozen=True)
class Link:
    """Each of these channels of the writers' last axis is only ever multiplied by the readers' rows for it."""

    writers: Sequence[str]
    readers: Sequence[str]
    start: int = 0


def norm_links(model: FloatModel) -> Iterator[Link]:
    for node in (node for node in model.nodes if node.op_type.endswith("Normalization")):
        are_its_own = all(len(model.readers[name]) == 1 for name in node.input[1:])
        if are_its_own and model.only_products_read(node.output[0]):
            yield Link(node.input[1:], [reader.input[1] for reader in model.readers[node.output[0]]])


def gate_links(model: FloatModel) -> Iterator[Link]:
    """In a gated MLP, from the half that passes no activation. That may be a part of a joined matrix."""
    for node in (node for node in model.nodes if node.op_type == "Mul" and model.only_products_read(node.output[0])):
        for tensor in (name for name in node.input if name in model.producers and len(model.readers[name]) == 1):
            source, start = model.producers[tensor], 0
            if source.op_type == "Split" and len(model.readers[source.input[0]]) == 1:
                start = int(model.weight(source.input[1])[: list(source.output).index(tensor)].sum())
                tensor = source.input[0]
            readers = [reader.input[1] for reader in model.readers[node.output[0]]]
            if readers and len(set(node.input)) > 1 and (writers := model.writer_of(tensor)):
                yield Link(writers, readers, start)


def smooth(model: FloatModel, links: Sequence[Link], sensitivity: Sensitivity) -> None:
    for link in track(links, "Smoothing"):
        factors = _best_factors({name: model.weight(name) for name in link.readers}, sensitivity)
        for name in link.readers:
            model.weight(name).mul_(factors[:, None])
        for name in link.writers:
            model.weight(name)[..., link.start : link.start + len(factors)] /= factors


def _best_factors(readers: dict[str, Tensor], sensitivity: Sensitivity) -> Tensor:
    # A channel that was quiet in these texts may not be in others.
    inputs = torch.stack([sensitivity.inputs[name] for name in readers]).sum(dim=0).float()
    inputs = inputs + inputs.median() + 1e-30
    outputs = {name: sensitivity.outputs[name].float() for name in readers}
    sizes = torch.stack([weight.square() @ outputs[name] for name, weight in readers.items()]).sum(dim=0)
    ideal = (inputs / (sizes + 1e-30)) ** 0.25
    ideal = (ideal / ideal.median()).clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)

    def cost(factors: Tensor) -> float:
        peaks = {name: (weight * factors[:, None]).abs_().amax(dim=0) for name, weight in readers.items()}
        return float((inputs / factors**2).sum()) * sum(float(peaks[name].square() @ outputs[name]) for name in readers)

    return min((ideal**strength for strength in _STRENGTHS), key=cost)
