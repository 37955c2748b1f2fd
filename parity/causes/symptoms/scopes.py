"""Where in the model a mistake behind wrong outputs may be made."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torch import nn

from parity.causes.explanation import Explanation
from parity.causes.proof import Proof, Support
from parity.causes.symptoms.reproducible import Reproducible
from parity.reference.model import Patch
from parity.reference.patches import Change, Selector, changing, is_norm


@dataclass(frozen=True)
class Scope:
    """Every module of one kind, or one of them."""

    is_of_the_kind: Selector
    layers: range  # that those modules are in
    module: str | None = None

    def selects(self, path: str, module: nn.Module) -> bool:
        return self.is_of_the_kind(path, module) and self.module in (None, path)

    def patch(self, change: Change) -> Patch:
        return changing(self.selects, change)

    def placed(self, explanation: Explanation) -> Explanation:
        return replace(explanation, module=self.module, layers=self.layers)


def scopes(symptom: Reproducible, is_of_the_kind: Selector) -> Iterator[Scope]:
    """Everywhere, and then each suspect alone. None, if the fault is known to lie in another kind of module."""
    suspects, layers = suspect_modules(symptom, is_of_the_kind), symptom.suspects.all_layers
    if any(symptom.reference.layer_of(path) is not None for path in suspects):
        yield Scope(is_of_the_kind, layers)
    for path in suspects if symptom.suspects.each_alone else ():
        layer = symptom.reference.layer_of(path)
        yield Scope(is_of_the_kind, range(0) if layer is None else range(layer, layer + 1), path)


def suspect_modules(symptom: Reproducible, selects: Selector) -> dict[str, nn.Module]:
    """Those that the fault may be in, without their weights."""
    where, reference = symptom.suspects, symptom.reference
    stages = [reference.layers[layer] for layer in where.layers]
    if where.includes_the_head:
        stages += [reference.final_norm, reference.head]
    near, suspects = where.near, {}
    for stage in stages:
        for path, module in reference.skeleton(stage).named_modules(prefix=stage):
            if selects(path, module) and (path.startswith(near) or near.startswith(path)):
                suspects[path] = module
    return suspects


def suspect_norms(symptom: Reproducible) -> list[tuple[str, ...]]:
    """By name, each alone and with those beside it: the query's and the key's are written together."""
    reference, groups = symptom.reference, []
    for path in suspect_modules(symptom, is_norm):
        parent = path.rpartition(".")[0]
        children = reference.skeleton(parent).named_children()
        siblings = [reference.local_name(f"{parent}.{name}") for name, child in children if is_norm(name, child)]
        groups += [(reference.local_name(path),), tuple(siblings)]
    return list(dict.fromkeys(groups))


def unless_weights_could(symptom: Reproducible, scope: Scope, patch: Patch, proof: Proof) -> Support:
    doubt = symptom.doubt_from_weights(patch, is_everywhere=scope.module is None)
    return proof.in_doubt(doubt) if doubt else proof


def is_named(symptom: Reproducible, *names: str) -> Callable[[str, nn.Module], bool]:
    return lambda path, _: symptom.reference.local_name(path) in names
