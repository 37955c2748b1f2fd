"""A norm that the graph leaves out, such as those that newer models have on their queries and keys."""

from collections.abc import Iterator

from context_bins.system.words import listed
from parity.causes.explanation import Explanation, Mistake
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.scopes import is_named, scopes, suspect_norms
from parity.reference.patches import skipping


@explains(Reproducible, "missing-norm", "graph")
def left_out(symptom: Reproducible) -> Iterator[Explanation]:
    for names in suspect_norms(symptom):
        for scope in scopes(symptom, is_named(symptom, *names)):
            if scope.module and len(names) > 1:
                continue
            patch = skipping(scope.selects)
            if proof := symptom.prove(patch):
                in_layers = Mistake("The graph leaves out {norms} {where}.", {"norms": listed(names)})
                message = in_layers if scope.layers else f"The graph leaves out {scope.module}."
                fix = "Export with code that is written for this model's type."
                yield scope.placed(Explanation(message, fix, proof, {"norms": names}, patch=patch))
