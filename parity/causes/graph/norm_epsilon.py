"""A norm with another epsilon."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from context_bins.system.words import listed
from parity.causes.explanation import Explanation, Mistake
from parity.causes.fitting import significant
from parity.causes.registry import explains
from parity.causes.symptoms.reproducible import Fitted, Reproducible
from parity.causes.symptoms.scopes import Scope, is_named, scopes, suspect_modules, suspect_norms, unless_weights_could
from parity.reference.model import Patch
from parity.reference.patches import epsilon_name, is_norm

_STARTS = np.array([1e-3, 0.3, 3, 30, 1e3, 3e4])  # times the model's
_SWITCHES_OFF = "So large an epsilon all but switches the block off, as a zeroed matrix would."


@explains(Reproducible, "norm-epsilon", "graph")
def other_epsilon(symptom: Reproducible) -> Iterator[Explanation]:
    for scope in scopes(symptom, lambda path, module: is_norm(path, module) and hasattr(module, epsilon_name(module))):
        norm = next(iter(suspect_modules(symptom, scope.selects).values()))
        wanted = getattr(norm, epsilon_name(norm))
        if fitted := symptom.fit(partial(_with_epsilon, scope), wanted * _STARTS):
            names = (symptom.reference.local_name(scope.module),) if scope.module and scope.layers else ()
            yield _explanation(symptom, scope, names, fitted, wanted)
            for group in (group for group in suspect_norms(symptom) if names and names[0] in group):
                everywhere = Scope(is_named(symptom, *group), symptom.suspects.all_layers)
                if proof := symptom.prove(_with_epsilon(everywhere, fitted.value)):
                    yield _explanation(symptom, everywhere, group, Fitted(fitted.value, proof), wanted)


def _explanation(
    symptom: Reproducible, scope: Scope, names: Sequence[str], fitted: Fitted, wanted: float
) -> Explanation:
    """`names` are those of the norms within a layer, unless it is all of them."""
    patch = _with_epsilon(scope, fitted.value)
    support = unless_weights_could(symptom, scope, patch, fitted.proof)
    subject = f"{listed(names)} use" if len(names) > 1 else f"{next(iter(names), 'norm')} uses"
    explanation = Explanation(
        Mistake(
            "The graph's {subject} epsilon {epsilon:g} {where}, and the model's is {wanted:g}.",
            {"subject": subject, "epsilon": significant(fitted.value, 3), "wanted": wanted},
        ),
        f"Export with epsilon {wanted:g}, from config.json.",
        fitted.proof.in_doubt(_SWITCHES_OFF) if fitted.value > 1 else support,
        {"epsilon": fitted.value, "model_epsilon": wanted},
        patch=patch,
    )
    return scope.placed(explanation)


def _with_epsilon(scope: Scope, epsilon: float) -> Patch:
    return scope.patch(lambda norm, _: setattr(norm, epsilon_name(norm), epsilon))
