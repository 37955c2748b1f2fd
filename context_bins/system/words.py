"""Numbers and lists as a person would say them."""

from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Context, Decimal

_NAMED = 3  # of a long list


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


def listed(names: Sequence[str], conjunction: str = "and") -> str:
    """ "a, b and c" """
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} {conjunction} {names[-1]}"


def some_of(names: Sequence[str]) -> str:
    """ "a, b, c and 5 more" """
    return listed([*names[:_NAMED], f"{len(names) - _NAMED} more"] if len(names) > _NAMED + 1 else names)


def percent(share: float, round_up: bool = False) -> str:
    """With two digits, and never an exponent."""
    two_digits = Context(prec=2, rounding=ROUND_CEILING if round_up else ROUND_HALF_EVEN)
    return f"{two_digits.normalize(Decimal(f'{100 * share:.6g}')):f}%"
