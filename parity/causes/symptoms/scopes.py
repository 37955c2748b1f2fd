"""Where in the model a mistake behind wrong outputs may be made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from parity.causes.explanation import WHERE, Explanation
from parity.causes.proof import Proof, Support
from parity.causes.symptoms.outputs import WrongOutputs
from parity.reference.model import Tweak
from parity.reference.tweaks import Change, Selector, changing

_WEIGHTS_COULD = "In one module, other weights could do the same. The ONNX source would tell."


@dataclass(frozen=True)
class Scope:
    """Every module of one kind, or one of them."""

    is_of_the_kind: Selector
    layers: range  # of the shard
    module: str | None = None

    @property
    def words(self) -> str:
        return f"in {self.module}" if self.module else WHERE

    def selects(self, path: str, module: nn.Module) -> bool:
        return self.is_of_the_kind(path, module) and self.module in (None, path)

    def tweak(self, change: Change) -> Tweak:
        return changing(self.selects, change)

    def placed(self, explanation: Explanation) -> Explanation:
        return replace(explanation, module=self.module, layers=() if self.module else self.layers)


def scopes(symptom: WrongOutputs, is_of_the_kind: Selector) -> Iterator[Scope]:
    """Everywhere, and then each suspect alone. None, if the fault is known to lie in another kind of module."""
    suspects, layers = suspect_modules(symptom, is_of_the_kind), symptom.found.graph.layers
    if any(symptom.reference.layer_of(path) is not None for path in suspects):
        yield Scope(is_of_the_kind, layers)
    for path in suspects:
        yield Scope(is_of_the_kind, layers, path)


def suspect_modules(symptom: WrongOutputs, selects: Selector) -> dict[str, nn.Module]:
    """Those that the fault may be in, without their weights."""
    found, reference = symptom.found, symptom.reference
    stages = [reference.layers[layer] for layer in suspect_layers(symptom)]
    if found.graph.predicts and found.tap.kind == "exit":
        stages += [reference.final_norm, reference.head]
    near, suspects = found.finding.module or "", {}
    for stage in stages:
        for path, module in reference.skeleton(stage).named_modules(prefix=stage):
            if selects(path, module) and (path.startswith(near) or near.startswith(path)):
                suspects[path] = module
    return suspects


def suspect_layers(symptom: WrongOutputs) -> range:
    layers = symptom.found.finding.layers
    return range(layers[0], layers[1] + 1) if layers else range(0)


def unless_weights_could(symptom: WrongOutputs, scope: Scope, proof: Proof) -> Support:
    """For a mistake in the maths that other weights can mimic. The source rules them out, and so does its recurring."""
    found = symptom.found
    goes_on = found.tap.layer < found.graph.layers.stop or sum(not check.passes for check in symptom.others) > 1
    recurs = scope.module is None and len(symptom.reference.layers) > 1 and goes_on
    return proof if found.culprit or recurs else proof.in_doubt(_WEIGHTS_COULD)


def role_of(symptom: WrongOutputs, path: str) -> str:
    """A module's name within its layer, such as "self_attn.o_proj"."""
    layer = symptom.reference.layer_of(path)
    return path if layer is None else path.removeprefix(f"{symptom.reference.layers[layer]}.")


def has_role(symptom: WrongOutputs, *roles: str) -> Callable[[str, nn.Module], bool]:
    return lambda path, _: role_of(symptom, path) in roles
