"""What a graph holds for one parameter, beside what it should hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from context_bins.contract.tensors import Array
from context_bins.editing.stored import Use
from parity import policy
from parity.describe.sample import Codes, Pair
from parity.measure import distance, lengths
from parity.reference.model import Reference
from parity.reference.patches import adds_one
from qnn_runner.programs import Weight

_SAMPLED_ROWS = 16


@dataclass(frozen=True)
class Part:
    """Some rows of a constant that are some rows of a parameter: an exporter may cut by head, or join matrices."""

    weight: Weight
    rows: range
    parameter: str
    start: int

    def of(self, parameter: Array) -> Array:
        return parameter[self.start : self.start + len(self.rows)]

    def within(self, constant: Array) -> Array:
        return constant[self.rows.start : self.rows.stop]


@dataclass(frozen=True, eq=False)
class HeldWeight:
    """What a graph has for one parameter."""

    reference: Reference
    parts: Sequence[Part]  # in the order of the parameter's rows
    moved: Array | None = None  # the factors that a recipe has put on it, and taken off its neighbours

    @property
    def parameter(self) -> str:
        return self.parts[0].parameter

    @property
    def use(self) -> Use:
        return self.parts[0].weight.use

    @property
    def bits(self) -> int:
        return min(part.weight.bits for part in self.parts)

    @cached_property
    def _held(self) -> Array:
        blocks = [part.within(part.weight.read()) for part in self.parts]
        held = np.require(blocks[0] if len(blocks) == 1 else np.concatenate(blocks), requirements=("W",))
        return torch.from_numpy(held).contiguous().numpy()  # numpy takes five times as long over a transposed one

    @cached_property
    def pair(self) -> Pair:
        """As the graph holds it, and as it should."""
        held = self._held
        right = right_values(self.reference, self.parameter)
        right = right if self.moved is None else right * self.moved
        codes = self._codes()
        return Pair(held, right, rounding_noise(held, codes), codes)

    @property
    def values(self) -> Array:
        """For PyTorch: in the parameter's own form, and without any factors that were moved."""
        return self._for_pytorch(self._held)

    @property
    def may_be_tuned(self) -> bool:
        """It is a quantized matrix, and each of its rows is still recognised."""
        is_related = self.difference <= policy.UNRELATED and not self._has_a_foreign_row
        return self.use == "matrix" and self.pair.codes is not None and is_related

    @property
    def rounded_to_nearest(self) -> Array:
        """For PyTorch: the checkpoint's values, on the graph's own steps."""
        right, codes = self.pair.right, self.pair.codes
        return self._for_pytorch(right if codes is None else np.rint(right / (codes.step + 1e-30)) * codes.step)

    def _for_pytorch(self, held: Array) -> Array:
        values = held if self.moved is None else held / self.moved
        shape = self.reference.skeleton("").get_parameter(self.parameter).shape
        offset = gain_offset(self.reference, self.parameter)
        return np.ascontiguousarray(values - offset if offset else values).reshape(shape)

    @cached_property
    def _lengths(self) -> tuple[Array, Array, Array]:
        """Of each row: its error, its right values and its rounding."""
        with np.errstate(all="ignore"):
            return lengths(self.pair.held - self.pair.right), lengths(self.pair.right), lengths(self.pair.noise)

    @cached_property
    def difference(self) -> float:
        error, size, _ = map(np.linalg.norm, self._lengths)
        return float(error / (size + 1e-30)) if np.isfinite(error) else policy.NAN_ERROR

    @property
    def differs(self) -> bool:
        """By more than rounding does, or a recipe that tunes the rounding."""
        _, size, noise = map(np.linalg.norm, self._lengths)
        rounding = float(noise / (size + 1e-30))
        is_far = self.difference > min(rounding, policy.UNRELATED) or self._has_a_foreign_row
        return is_far and not _is_rounded_to_nearest(self.pair)

    @property
    def _has_a_foreign_row(self) -> bool:
        """A few of them can hide in the rounding of all the others."""
        errors, sizes, noise = self._lengths
        allowed = np.maximum(policy.UNRELATED * sizes, policy.FACTOR * noise) + policy.EXACT_MAP * np.median(sizes)
        return self.pair.held.shape[1] > 1 and bool((errors > allowed).any())

    @property
    def node(self) -> str:
        """That reads its worst part."""
        return max(self.parts, key=lambda part: distance(part.of(self.pair.held), part.of(self.pair.right))).weight.node

    def _codes(self) -> Codes | None:
        grids = [[*map(part.within, grid)] for part in self.parts if (grid := part.weight.grid())]
        if len(grids) < len(self.parts):
            return None
        step, zero = grids[0] if len(grids) == 1 else map(np.concatenate, zip(*grids, strict=True))
        return Codes(step, zero, self.bits)


def _is_rounded_to_nearest(pair: Pair) -> bool:
    """At 2 bits, that can be as far off as another matrix. A step beyond a row's largest value is no excuse."""
    if pair.codes is None:
        return False
    steps = np.abs(pair.codes.step) * _codes_per_step(pair.held, pair.codes)
    largest, slack = np.abs(pair.right).max(axis=1, keepdims=True), 1 + policy.FP16_ROUNDING
    return bool((steps <= slack * largest).all() and (2 * np.abs(pair.held - pair.right) <= slack * steps).all())


def _codes_per_step(held: Array, codes: Codes) -> int:
    """A grid that has no zero, and its values at half steps, is stored as the odd codes of one twice as fine."""
    some = slice(None, None, len(held) // _SAMPLED_ROWS + 1)
    with np.errstate(all="ignore"):
        are_odd = np.rint(held[some] / codes.step[some]) % 2 == 1
    return 2 if held.shape[1] > 1 and are_odd.all() else 1


def rounding_noise(held: Array, codes: Codes | None) -> Array:
    """A quantizer gives a row of zeros any step, so that step says nothing."""
    sizes = np.nan_to_num(lengths(held)[:, None], posinf=0) / np.sqrt(held.shape[1])
    noise = (policy.EXACT_MAP * sizes).astype(np.float32)
    if codes:
        steps = codes.step if codes.step.strides[1] else codes.step[:, :1]  # most have one for a whole row
        steps = steps * _codes_per_step(held, codes)
        has_a_step = (sizes > 0) | (held.shape[1] == 1)
        noise = np.maximum(noise, np.abs(steps) * has_a_step * np.float32(policy.RECIPE_ALLOWANCE / np.sqrt(12)))
    return np.broadcast_to(noise, held.shape)


def right_values(reference: Reference, parameter: str) -> Array:
    """As a graph should hold them: [rows, columns]."""
    values, offset = reference.weight(parameter), gain_offset(reference, parameter)
    return np.asarray(values + offset if offset else values).reshape(len(values), -1)


def gain_offset(reference: Reference, parameter: str) -> np.float32:
    """What the model adds to a parameter before it uses it."""
    module, _, name = parameter.rpartition(".")
    return np.float32(adds_one(reference.skeleton(module), name))
