"""A norm that the graph leaves out, such as those that newer models have on their queries and keys."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import has_role, role_of, scopes, suspect_modules
from parity.reference.tweaks import is_norm, skipping
from parity.report.words import listed


@explains(Reproducible, "missing-norm", "graph")
def left_out(symptom: Reproducible) -> Iterator[Explanation]:
    for roles in _suspect_roles(symptom):
        for scope in scopes(symptom, has_role(symptom, *roles)):
            if scope.module and len(roles) > 1:
                continue
            tweak = skipping(scope.selects)
            if proof := symptom.prove(tweak):
                what = scope.module or f"{listed(roles)} {scope.words}"
                fix = "Export with code that is written for this model's type."
                yield scope.placed(
                    Explanation(f"The graph leaves out {what}.", fix, proof, {"norms": roles}, tweak=tweak)
                )


def _suspect_roles(symptom: Reproducible) -> list[tuple[str, ...]]:
    """Each suspect norm alone, and with those beside it: the query's and the key's are forgotten together."""
    groups = []
    for path in suspect_modules(symptom, is_norm):
        parent = path.rpartition(".")[0]
        children = symptom.reference.skeleton(parent).named_children()
        siblings = [role_of(symptom, f"{parent}.{name}") for name, child in children if is_norm(name, child)]
        groups += [(role_of(symptom, path),), tuple(siblings)]
    return list(dict.fromkeys(groups))
