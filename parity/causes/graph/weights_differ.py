"""A weight in the graph that is not the checkpoint's."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import combinations

import numpy as np
import torch
from torch import Tensor, nn

from context_bins.contract.tensors import Array
from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.compare.outputs.quantized_weights import RoundedWeights
from parity.locate.graph_weights import GraphWeights, distance

_FIX = "Export again from the checkpoint, and compare the file's hash with the original's."


@explains(WrongOutputs, "weights-differ", "graph", order=0)
def other_weights(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Direct evidence: the graph holds other numbers, and with them PyTorch gives the graph's inner tensor."""
    inside, culprit = symptom.found.inside, symptom.found.culprit
    if not (inside and culprit) or symptom.found.finding.origin != "graph" or culprit.point.side == "in":
        return
    module = culprit.point.module
    for parameter, held, node in GraphWeights(inside).differing(module):
        tweak = partial(_set, module, parameter, torch.from_numpy(held))
        if inside.reproduces(culprit, tweak):
            name = f"{module}.{parameter}"
            right = symptom.reference.weight(name)
            yield Explanation(
                f"The graph's {name} is not the checkpoint's: {_how(held, right)}.",
                _FIX,
                Proof(f"With the graph's own values for it, PyTorch reproduces the wrong output of {module}."),
                {"weight": name, "difference": distance(held, right)},
                node=node,
                tweak=tweak,
            )
            return


@explains(WrongOutputs, "weights-differ", "graph")
def exchanged_matrices(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Two matrices of one shape in each other's place, such as gate and up. This needs no source."""
    layers, reference = symptom.found.finding.layers, symptom.reference
    for layer in reference.layers[layers[0] : layers[1] + 1] if layers else ():
        shapes = {
            path: module.weight.shape
            for path, module in reference.skeleton(layer).named_modules()
            if isinstance(module, nn.Linear)
        }
        for first, second in (pair for pair in combinations(shapes, 2) if shapes[pair[0]] == shapes[pair[1]]):
            for stages, words in ((reference.layers, "every layer"), ([layer], layer)):
                if proof := symptom.prove(tweak := partial(_exchange, stages, first, second)):
                    message, fix = (
                        f"The weights of {first} and {second} are exchanged in {words}.",
                        "Export again, pairing weights by name.",
                    )
                    yield Explanation(
                        message,
                        fix,
                        proof,
                        {"weight": f"{layer}.{first}.weight"},
                        module=f"{layer}.{first}",
                        tweak=tweak,
                    )


@explains(WrongOutputs, "weights-differ", "graph", order=2)
def transposed_matrix(symptom: WrongOutputs) -> Iterator[Explanation]:
    """With no source to read, the one damage that has no parameters can still be tried on each suspect."""
    rounding = next((tweak for tweak in symptom.found.check.base if isinstance(tweak, RoundedWeights)), None)
    for module in () if symptom.found.inside else symptom.modules(lambda _, module: isinstance(module, nn.Linear)):
        right = symptom.reference.weight(f"{module}.weight")
        for held in (right.T.reshape(right.shape), right.reshape(right.shape[::-1]).T)[
            : 1 + (len(right) != len(right.T))
        ]:
            values = torch.from_numpy(held.copy())
            if proof := symptom.prove(
                tweak := partial(_set, module, "weight", rounding.rounded(module, values) if rounding else values)
            ):
                message = f"The graph's {module}.weight is not the checkpoint's: it is transposed."
                yield Explanation(message, _FIX, proof, {"weight": f"{module}.weight"}, module=module, tweak=tweak)


def _set(module: str, parameter: str, values: Tensor, name: str, stage: nn.Module, _: ExitStack) -> None:
    if owner := dict(stage.named_modules(prefix=name)).get(module):
        setattr(owner, parameter, nn.Parameter(values, requires_grad=False))


def _exchange(stages: list[str], first: str, second: str, name: str, stage: nn.Module, _: ExitStack) -> None:
    if name in stages:
        a, b = stage.get_submodule(first), stage.get_submodule(second)
        a.weight, b.weight = b.weight, a.weight


def _how(held: Array, right: Array) -> str:
    if not np.isfinite(held).all():
        return "it holds NaN or infinity"
    close = 0.3 * distance(held, right)
    if held.ndim == 2:
        if (
            min(distance(held, right.T.reshape(right.shape)), distance(held, right.reshape(right.shape[::-1]).T))
            < close
        ):
            return "it is transposed"
        for axis, words in enumerate(("output", "input")):
            if distance(np.sort(held, axis=axis), np.sort(right, axis=axis)) < close / 30:
                return f"its {words} channels are permuted"
    scale = float((held * right).sum() / ((right**2).sum() + 1e-30))
    if distance(held, scale * right) < close / 10:
        return f"it is scaled by {scale:.4g}"
    changed = np.mean(np.abs(held - right) > 1e-3 * np.abs(right).mean())
    return f"it differs by {100 * distance(held, right):.3g}% of its size, in {100 * changed:.3g}% of its values"
