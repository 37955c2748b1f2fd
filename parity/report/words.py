"""Words that the terminal and the page share."""

from context_bins.findings import Finding
from context_bins.system.words import percent
from parity import policy

DECIBELS = "Higher is better: 20 dB is a difference of 10%, 40 dB of 1%, and 60 dB of 0.1%."
ORIGINS = {
    "host": "the app or config that feeds the graphs",
    "graph": "the exported model itself, on any machine",
    "backend": "what runs the graphs, which are right on the CPU",
    "quantization": "too few bits, or too narrow a range",
    "prompt": "the text or tokens that go in, or when the answer is ended",
    "unknown": "what is at hand does not settle it",
}
COLUMNS = (
    f"The figures are the agreement with PyTorch in dB, at the worst token. {DECIBELS} Below 0, the error is larger "
    "than the values. Local is for the shard alone, given the inputs that it got, right or wrong. Floor is what "
    "rounding alone would leave: a shard is wrong if Local is 8 dB or more below it. Accumulated includes wrong inputs "
    "and the errors of the shards before."
)


def difference(error: float) -> str:
    """An error in words that need no knowledge of dB."""
    return percent(error) if error < policy.NAN_ERROR else f"{percent(policy.NAN_ERROR)} or more"


def effect_of(finding: Finding) -> float | None:
    """In mean KL. Taking a fault away may gain nothing while another is left, so what it does alone counts too."""
    return max((finding.values[key] for key in ("cost_kl", "alone_kl") if key in finding.values), default=None)


def cost_in_words(finding: Finding) -> str | None:
    effect = effect_of(finding)
    if effect is None:
        return None
    words = f"a mean KL of {finding.values['cost_kl']:.2g} on these tokens"
    if "alone_kl" in finding.values:
        words += f", and {finding.values['alone_kl']:.2g} without the other faults"
    return f"{words}. That is too little to explain garbage." if effect < policy.MAX_KL else f"{words}."


def unaccounted_in_words(left: float, kl: float) -> str:
    return (
        f"These findings do not account for the damage: of a mean KL of {kl:.2g}, {left:.2g} is left without them. "
        "That comes from quantization, or from a fault that was not found. Mend them, and check again."
    )
