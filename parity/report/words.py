"""Words that the terminal and the page share."""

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
