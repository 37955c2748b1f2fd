"""RoPE's frequencies, for each type that transformers has."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pydantic import ConfigDict, PositiveFloat, PositiveInt

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError


@dataclass(frozen=True)
class Rope:
    """RoPE's base and scaling, under the names of transformers' `rope_parameters`."""

    __pydantic_config__ = ConfigDict(allow_inf_nan=False)

    rope_theta: PositiveFloat = 10000.0
    rope_type: str = "default"
    factor: PositiveFloat = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    attention_factor: float | None = None
    beta_fast: PositiveFloat = 32.0  # these five are YaRN's
    beta_slow: PositiveFloat = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    turning_share: float = 1.0  # of the pairs, for "proportional": the others stand still

    def frequencies(self, pairs: int, context: int) -> Array:
        """Radians per position for each channel pair. Types that go by the text's length take the context for it."""
        if self.rope_type not in _SCALINGS:
            raise QnnRunnerError(
                f"rope_scaling type {self.rope_type!r} is not supported. Use a model with: {', '.join(ROPE_TYPES)}."
            )
        return _SCALINGS[self.rope_type](self, _unscaled(self.rope_theta, pairs), context).astype(np.float32)

    @property
    def scaling_in_words(self) -> str:
        if self.rope_type == "default":
            return "no RoPE scaling"
        has_a_length = self.rope_type not in ("linear", "proportional")
        trained = f" over {self.original_max_position_embeddings} positions" if has_a_length else ""
        return f"{self.rope_type} RoPE scaling with factor {self.factor:g}{trained}"

    @property
    def amplitude(self) -> float:
        if self.rope_type not in WITH_AN_AMPLITUDE:
            return 1.0
        if self.attention_factor:
            return self.attention_factor
        stretch = math.log(max(self.factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / math.log(self.original_max_position_embeddings))
        if self.mscale and self.mscale_all_dim:
            return (1 + 0.1 * self.mscale * stretch) / (1 + 0.1 * self.mscale_all_dim * stretch)
        return 1 + 0.1 * stretch


def _unscaled(theta: float, pairs: int) -> Array:
    """float32 as in transformers: at position 4000 one last bit of a frequency is 2e-4 radians."""
    exponents = np.arange(pairs, dtype=np.float32) / np.float32(pairs)
    return np.asarray(1 / (theta ** exponents.astype(np.float64)).astype(np.float32))


def _slowed(rope: Rope, base: Array, kept: Array) -> Array:
    """Each pair keeps its share `kept` of its frequency, and has the rest divided by the factor."""
    return np.asarray((1 - kept) * base / rope.factor + kept * base)


def _llama3(rope: Rope, base: Array, _: int) -> Array:
    turns = rope.original_max_position_embeddings * base / (2 * math.pi)
    kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    return _slowed(rope, base, kept.clip(0, 1))


def _yarn(rope: Rope, base: Array, _: int) -> Array:
    def pair_that_turns(times: float) -> float:
        """Over the length that the model was trained on."""
        wavelength = rope.original_max_position_embeddings / times
        log_theta = math.log(rope.rope_theta) or 1e-9  # a fit may try a theta of 1
        return len(base) * math.log(wavelength / (2 * math.pi)) / log_theta

    first, last = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    slowed = (np.arange(len(base), dtype=np.float32) - first) / ((last - first) or 0.001)
    return _slowed(rope, base, 1 - slowed.clip(0, 1))


def _longrope(rope: Rope, base: Array, context: int) -> Array:
    factors = rope.long_factor if context > rope.original_max_position_embeddings else rope.short_factor
    if len(factors) != len(base):
        raise QnnRunnerError(
            f"longrope lists {len(factors)} factors for {len(base)} channel pairs. Use this model's own config."
        )
    return np.asarray(base / np.array(factors, np.float32))


def _dynamic(rope: Rope, base: Array, context: int) -> Array:
    overrun = max(context / rope.original_max_position_embeddings - 1, 0)
    pairs = len(base)
    return _unscaled(rope.rope_theta * (1 + rope.factor * overrun) ** (pairs / max(pairs - 1, 1)), pairs)


def _proportional(rope: Rope, base: Array, _: int) -> Array:
    turns = np.arange(len(base)) < int(rope.turning_share * len(base))
    return np.asarray(turns * base / rope.factor)


_SCALINGS: dict[str, Callable[[Rope, Array, int], Array]] = {
    "default": lambda rope, base, _: base,
    "linear": lambda rope, base, _: base / rope.factor,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
ROPE_TYPES = tuple(_SCALINGS)
WITH_AN_AMPLITUDE = ("longrope", "yarn")  # these multiply both tables too
