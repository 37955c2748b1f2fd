"""Numbers and lists as a person would say them."""

from collections.abc import Iterable, Sequence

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


def spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] -> "0-2, 5" """
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """ "step 3", or "steps 0-2, 5" """
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {spans(distinct)}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """ "a, b and c" """
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def difference(error: float) -> str:
    """An error in words that need no knowledge of dB."""
    return percent(error) if error < policy.NAN_ERROR else f"{percent(policy.NAN_ERROR)} or more"


def percent(share: float) -> str:
    """With two digits, and never an exponent."""
    rounded = float(f"{100 * share:.2g}")
    return f"{rounded:.10f}".rstrip("0").rstrip(".") + "%"
