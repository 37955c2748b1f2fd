"""What to say of a KL that is over its limit, where nothing is broken."""

from dataclasses import replace

from context_bins.findings import Finding
from parity.causes.registry import catalogue
from parity.causes.symptoms.loss import Loss

_MAY_HIDE_A_FAULT = "Not every shard could be checked, so a fault may add to it."


def plain_loss(loss: Loss, max_kl: float) -> Finding:
    return Finding(
        f"No fault was found, but the mean KL from PyTorch is {loss.kl:.3g}, over the limit of {max_kl:g}.",
        "quantization",
        fix=f"{loss.precision}, or the inputs' and outputs' encoding, is too coarse for this model: use more bits.",
        values={"kl": loss.kl},
    )


def explained_loss(loss: Loss, plain: Finding) -> tuple[Finding, list[Finding]]:
    """With its cause, if a simulation of the quantized weights gives it; and notes."""
    tried = catalogue().explain(loss)
    if tried.best is None:
        return replace(plain, evidence=(loss.evidence, "That is too little to account for the loss.")), tried.notes
    explanation = tried.best if loss.every_shard_is_cleared else tried.best.in_doubt(_MAY_HIDE_A_FAULT)
    return replace(explanation.at(plain), message=f"{plain.message} {explanation.worded()}"), tried.notes
