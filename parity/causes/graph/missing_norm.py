"""A norm that the graph leaves out, such as those that newer models have on their queries and keys."""

from collections.abc import Iterator

from context_bins.system.words import listed
from parity.causes.explanation import Explanation, Mistake
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import is_named, scopes, suspect_modules
from parity.reference.patches import is_norm, skipping


@explains(Reproducible, "missing-norm", "graph")
def left_out(symptom: Reproducible) -> Iterator[Explanation]:
    for names in _suspect_names(symptom):
        for scope in scopes(symptom, is_named(symptom, *names)):
            if scope.module and len(names) > 1:
                continue
            patch = skipping(scope.selects)
            if proof := symptom.prove(patch):
                in_layers = Mistake("The graph leaves out {norms} {where}.", {"norms": listed(names)})
                message = f"The graph leaves out {scope.module}." if scope.module else in_layers
                fix = "Export with code that is written for this model's type."
                yield scope.placed(Explanation(message, fix, proof, {"norms": names}, patch=patch))


def _suspect_names(symptom: Reproducible) -> list[tuple[str, ...]]:
    """Each suspect norm alone, and with those beside it: the query's and the key's are forgotten together."""
    groups = []
    for path in suspect_modules(symptom, is_norm):
        parent = path.rpartition(".")[0]
        children = symptom.reference.skeleton(parent).named_children()
        siblings = [
            symptom.reference.local_name(f"{parent}.{name}") for name, child in children if is_norm(name, child)
        ]
        groups += [(symptom.reference.local_name(path),), tuple(siblings)]
    return list(dict.fromkeys(groups))
