"""Simple maps on bare matrices, larger than the sample and rounded in blocks."""

import numpy as np
import pytest

from parity.compare.weights.moved_factors import moved_factors
from parity.describe.damage import describe
from parity.describe.sample import Codes, Pair

SHAPE = 320, 384


def right_of(seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=SHAPE) * np.exp(random.normal(0, 0.3, (SHAPE[0], 1)))


def rounded(wrong, right, bits, change_codes=lambda codes: codes):
    step = np.repeat(np.abs(wrong).reshape(len(wrong), -1, 16).max(axis=2), 16, axis=1) / (2 ** (bits - 1) - 1)
    zero = -step * 2 ** (bits - 1)
    codes = change_codes(np.rint((wrong - zero) / (step + 1e-30)))
    return Pair(zero + step * codes, right, 2 * step / np.sqrt(12), Codes(step, zero, bits))


MAPS = {
    "is scaled by -0.5": lambda right, _: -0.5 * right,
    "has some of its input channels zeroed": lambda right, _: right * (np.arange(SHAPE[1]) % 3 > 0),
    "has the wrong sign in some of its output channels": lambda right, r: right * r.choice([-1, 1], (SHAPE[0], 1)),
    "has a factor for each output channel": lambda right, r: right * np.exp(r.normal(0, 0.5, (SHAPE[0], 1))),
    "has a factor for each input channel": lambda right, r: right * np.exp(r.normal(0, 0.5, SHAPE[1])),
    "has its input channels permuted": lambda right, r: r.permutation(right, axis=1),
    "has its output channels permuted: in each run of 64, neighbours have become j and j + 32": lambda right, _: (
        right.reshape(-1, 32, 2, SHAPE[1]).swapaxes(1, 2).reshape(SHAPE)
    ),
    "has a change of rank 3, as an adapter makes": lambda right, r: (
        right + r.normal(size=(SHAPE[0], 3)) @ r.normal(size=(3, SHAPE[1]))
    ),
}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("words", MAPS)
def test_a_map_is_found_through_rounding(words, bits):
    right = right_of()
    damage = describe(rounded(MAPS[words](right, np.random.default_rng(1)), right, bits))
    assert (damage.words, damage.map is None) == (words, False)


def test_two_exchanged_rows_are_found_among_many():
    right = right_of()
    wrong = right.copy()
    wrong[[7, 300]] = right[[300, 7]]
    assert describe(rounded(wrong, right, 8)).words == "has its output channels permuted"


@pytest.mark.parametrize(
    ("words", "change"),
    [
        ("j and j + 16 have become neighbours", lambda codes: codes.reshape(-1, 2, 16).swapaxes(1, 2).reshape(SHAPE)),
        ("j and j + 1 are exchanged", lambda codes: codes.reshape(-1, 2)[:, ::-1].reshape(SHAPE)),
        ("signed and unsigned codes confused", lambda codes: (codes + 8) % 16),
        ("has its codes -1 away from their zero point", lambda codes: codes - 1),
    ],
)
def test_codes_are_misread_under_their_own_scales(words, change):
    right = right_of()
    assert describe(rounded(right, right, 4, change)).words.endswith(words)


@pytest.mark.parametrize("size", [0, 0.4, 3])
def test_noise_is_no_map(size):
    right = right_of()
    damage = describe(rounded(right + size * right_of(1), right, 4))
    assert (damage.map, damage.words.startswith("differs by")) == (None, True)


def test_one_map_holds_for_two_weights_only_with_one_value():
    twice, twice_too, thrice = (describe(rounded(f * right_of(s), right_of(s), 4)) for s, f in enumerate((2, 2, 3)))
    assert (twice.is_like(twice_too), twice.is_like(thrice)) == (True, False)


@pytest.mark.parametrize(
    ("shown", "are_moved"),
    [((1, 1), True), ((0.95, 0.75), True), ((1, 0), False), ((0, 0), False), ((1, 1, 0), False), ((2, 2), False)],
)
def test_mild_factors_are_moved_if_every_reader_shows_most_of_them(shown, are_moved):
    """A few channels are scaled, and GPTQ takes some of that back."""
    random = np.random.default_rng(3)
    gain, factors = random.normal(1, 0.1, (SHAPE[1], 1)), random.normal(1, 0.005, SHAPE[1])
    factors[::64] = 1.6
    held = gain / factors[:, None]
    readers = [
        rounded(right_of(seed) * (1 + share * (factors - 1)), right_of(seed), 4) for seed, share in enumerate(shown)
    ]
    assert (moved_factors(Pair(held, gain, 1e-3 * held), readers) is not None) == are_moved


@pytest.mark.parametrize(("lost", "gained", "are_moved"), [(1, 1, True), (1, 0, False), (0, 1, False), (1, 2, False)])
def test_factors_are_moved_only_if_one_side_loses_what_the_other_gains(lost, gained, are_moved):
    random, right = np.random.default_rng(2), right_of()
    gain, factors = random.normal(1, 0.1, (SHAPE[1], 1)), np.exp(random.normal(0, 0.5, SHAPE[1]))
    held = gain / factors[:, None] ** lost
    found = moved_factors(Pair(held, gain, 1e-3 * held), [rounded(right * factors**gained, right, 4)])
    assert found == (pytest.approx(factors, rel=1e-5) if are_moved else None)
