"""A factor on the embedding or on the logits that is missing, or that the model does not have."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from parity.causes.explanation import Explanation
from parity.causes.registry import explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.reproducible import Reproducible
from parity.causes.symptoms.run import WrongRun
from parity.reference.model import Patch, Reference
from parity.reference.patches import changing, changing_result

_STARTS = np.geomspace(1 / 256, 256, 9)
_WEIGHTS_COULD = "Scaled weights would do the same. The ONNX source would tell."
_KEYS = "such as embedding_multiplier, logits_scaling or final_logit_softcapping"


@explains(WrongOutputs, "output-scale", "graph")
def in_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    for stage in _suspect_stages(symptom):
        yield from _left_out(symptom, stage)
        yield from _other_factor(symptom, stage, f"Apply what config.json says, {_KEYS}, and nothing else.")


@explains(WrongOutputs, "output-scale", "unknown")
def after_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    """The graph's logits are right on the host, so the backend or the app has scaled them."""
    found = symptom.found
    if found.cleared == "graph" and found.graph.predicts and found.tap.kind == "exit":
        fix = "Check the scale that the logits are decoded with, and dump them before a temperature is applied."
        yield from _other_factor(symptom, symptom.reference.head, fix)


def _suspect_stages(symptom: WrongOutputs) -> list[str]:
    """The first norm all but hides a factor on the embedding, so that may show only in the second layer."""
    found, reference = symptom.found, symptom.reference
    stages = []
    if found.graph.embeds and found.tap.layer <= 1:
        stages.append(reference.embedding)
    if found.graph.predicts and found.tap.kind == "exit" and found.finding.module in (None, reference.head):
        stages.append(reference.head)
    return stages


@explains(WrongRun, "output-scale", "graph")
def cap_behind_the_logits(run: WrongRun) -> Iterator[Explanation]:
    if _factor_of(run.reference, run.reference.head) is None:
        yield from _left_out(run, run.reference.head)


def _left_out(symptom: Reproducible, stage: str) -> Iterator[Explanation]:
    reference = symptom.reference
    if stage not in reference.glue:
        return
    patch = changing(lambda path, _: path == stage, lambda module, _: setattr(module, "glue", lambda result: result))
    if proof := symptom.prove(patch):
        factor = _factor_of(reference, stage)
        does = f"multiplies them by {factor:.6g}" if factor else "caps them"
        yield Explanation(
            f"The graph passes {_what(reference, stage)} on as they are, and the model {does}.",
            f"Export with code that applies all of config.json, {_KEYS}.",
            proof,
            {"factor": 1 / factor} if factor else {},
            preferred=True,
            module=stage,
            patch=patch,
        )


def _factor_of(reference: Reference, stage: str) -> float | None:
    """None if what the model does after the stage is more than a factor."""
    gains = reference.glue_gains(stage)
    return float(gains.mean()) if torch.allclose(gains, gains.mean()) else None


def _other_factor(symptom: WrongOutputs, stage: str, fix: str) -> Iterator[Explanation]:
    fitted = symptom.fit(partial(_multiplied, stage), _STARTS)
    if fitted is None:
        return
    reference = symptom.reference
    weights_are_cleared = symptom.found.cleared is not None
    where = " after the head" if weights_are_cleared and stage == reference.head else ""
    yield Explanation(
        f"{_what(reference, stage).capitalize()} are multiplied by a factor of {fitted.value:.4g}{where}.",
        fix,
        fitted.proof if weights_are_cleared else fitted.proof.in_doubt(_WEIGHTS_COULD),
        {"factor": fitted.value},
        module=stage,
        patch=_multiplied(stage, fitted.value),
    )


def _multiplied(stage: str, factor: float) -> Patch:
    return changing_result(stage, lambda result: result * factor)


def _what(reference: Reference, stage: str) -> str:
    return "the logits" if stage == reference.head else "the embeddings"


@explains(WrongRun, "output-scale", "unknown")
def behind_the_logits(run: WrongRun) -> Iterator[Explanation]:
    for stage in (run.reference.embedding, run.reference.head):
        if fitted := run.fit(partial(_multiplied, stage), _STARTS[3:-3]):
            message = f"{_what(run.reference, stage).capitalize()} are multiplied by a factor of {fitted.value:.4g}."
            fix = f"Apply what config.json says, {_KEYS}, and dump the logits before a temperature is applied."
            yield Explanation(message, fix, fitted.proof, {"factor": fitted.value}, module=stage)
