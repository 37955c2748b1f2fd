"""Wrong cos and sin tables, or wrong position ids."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rope import Rope
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import Proof
from parity.causes.symptoms.inputs import WrongInput
from parity.compare.inputs.positions import table_fits
from parity.history.offset import fed_offset, first_with_positions
from parity.reference.rotary import Rotary, Tables, nearest_positions

_ROWS = 256
COUNT_FIX = (
    "Give each token the number of real tokens before it, in prompt chunks and decoding alike. Do not count pads."
)


@dataclass(frozen=True)
class TablesFit:
    """Tables that give the fed rows. If they do so only at other positions, `also` has that as a second mistake."""

    proof: Proof
    also: tuple[Explanation, ...]


@dataclass(frozen=True, eq=False)
class WrongPositions(WrongInput):
    model: Rotary
    rope: Rope  # the model's settings, to be varied
    offset: int | None  # that the host adds to all positions, if its first row shows it

    @cached_property
    def tokens(self) -> Array:
        """Those of the failing steps, or the first and last of very many."""
        tokens = np.array([token for mismatch in self.mismatches for token in mismatch.step.tokens])
        return np.unique(np.concatenate((tokens[: _ROWS // 2], tokens[-_ROWS // 2 :])))

    @property
    def right(self) -> Array:
        """Their positions, before the host's offset."""
        return np.asarray(self.view.conversation.rope_positions[self.tokens].reshape(len(self.tokens), -1)[:, 0])

    @property
    def fed(self) -> tuple[Array, Array]:
        return self.view.cos[self.tokens], self.view.sin[self.tokens]

    @property
    def pairs(self) -> int:
        return len(self.model.frequencies)

    def tables_of(self, rope: Rope) -> Tables:
        return Rotary(rope.frequencies(self.pairs, self.call.graph.context), rope.amplitude).tables

    def frequency_residual(self, rope: Rope) -> Array:
        return np.asarray(rope.frequencies(self.pairs, self.call.graph.context) - self._frequencies)

    def positions(self, tables: Tables) -> Array | None:
        """The position that each fed row stands for under these tables, if every row stands for one."""
        nearest, _ = nearest_positions(tables, *self.fed, self.call.graph.context)
        offset = nearest[0] - self.right[0] if self.offset is None else self.offset
        return next((each for each in (self.right + offset, nearest) if self.fits(tables, each).all()), None)

    def fit_tables(self, tables: Tables, mistakes: int = 1, is_fitted: bool = True) -> TablesFit | None:
        """The host's offset was read off the model's tables, and under these its first row may be another position."""
        offsets = [self.offset]
        if first := first_with_positions(self.view.calls()):
            own_offset = fed_offset(*first, int(self.view.conversation.positions[first[0].start]), tables)
            offsets += [] if own_offset in (None, self.offset) else [own_offset]
        fits = [replace(self, offset=offset)._fit_at_offset(tables, mistakes, is_fitted) for offset in offsets]
        return max(filter(None, fits), key=lambda fit: fit.proof.strength, default=None)

    def miscounting(self, tables: Tables, positions: Array) -> Explanation | None:
        """None if these are the right positions."""
        shifts = positions - self.right
        errors = shifts - (shifts[0] if self.offset is None else self.offset)
        evidence = f"Each of {len(positions)} fed row(s) is exactly the row of a whole position."
        proof = self.prove(evidence, self.fits(tables, positions), strength=(-1,))
        if not (proof and errors.any()):
            return None
        first = int(np.flatnonzero(errors)[0])
        token, fed, error = int(self.tokens[first]), int(positions[first]), int(errors[first])
        how = _miscounting_in_words(positions[first:], errors[first:], int(self.right[first]))
        return Explanation(
            f"From token {token} on, {how}: that token is fed position {fed} and should have {fed - error}.",
            COUNT_FIX,
            proof,
            {"offset": error, "first_token": token},
            cause="position-offset",
            origin="host",
        )

    def fits(self, tables: Tables, positions: Array) -> Array:
        """[cos and sin, tokens, pairs]. The prompt and token graphs may each have their own encodings."""
        fits = []
        for graph in {self.view.call(mismatch.step).graph for mismatch in self.mismatches}:
            sides = zip(self.fed, tables(positions), (graph.cos, graph.sin), strict=True)
            fits.append([table_fits(fed, made, spec, positions) for fed, made, spec in sides])
        return np.asarray(np.any(fits, axis=0))

    def _fit_at_offset(self, tables: Tables, mistakes: int, is_fitted: bool) -> TablesFit | None:
        positions = self.positions(tables)
        if positions is None:
            return None
        miscounting = self.miscounting(tables, positions)
        also = (miscounting,) if miscounting else ()
        evidence = f"Tables made that way equal the fed ones in all {self.pairs} pairs of {len(self.tokens)} token(s)."
        # Fewer mistakes are stronger. Among equals, so are tables that had no number to fit, as positions have.
        strength = (-mistakes - len(also),) if is_fitted else (-mistakes - len(also), 1)
        proof = self.prove(evidence, self.fits(tables, positions), strength)
        return TablesFit(proof, also) if proof else None

    @cached_property
    def _frequencies(self) -> Array:
        """Measured: roughly from the turn between neighbouring tokens, then finely from every second row."""
        cos, sin = (np.nan_to_num(table).astype(np.float64) for table in self.fed)
        rotations = cos + 1j * sin
        rough = self._rough_frequencies(rotations)
        nearest, _ = nearest_positions(Rotary(rough).tables, cos, sin, self.call.graph.context)
        positions = nearest[::-2, None]
        left = np.angle(rotations[::-2] * np.exp(-1j * positions * rough))
        return np.asarray(rough + (left * positions).sum(axis=0) / max((positions**2).sum(), 1))

    def _rough_frequencies(self, rotations: Array) -> Array:
        rope_steps = np.angle(rotations[1:] * rotations[:-1].conj())[np.diff(self.right) == 1]
        rope_steps = rope_steps[np.abs(rope_steps[:, 0]) > policy.SAME_TABLES]
        if not len(rope_steps):  # a single row: each pair turns at most as far as the one before it
            position = max(self.right[0] + (self.offset or 0), 1)
            return np.asarray(np.unwrap(np.angle(rotations[0])[::-1])[::-1] / position)
        fastest = rope_steps[:, 0]
        usual = fastest[np.abs(fastest - self.model.frequencies[0]).argmin()]
        return np.asarray(rope_steps[np.abs(fastest - usual) < policy.SAME_ROPE_ROW].mean(axis=0))


def _miscounting_in_words(positions: Array, errors: Array, right: int) -> str:
    """From the first wrong token on."""
    if len(positions) > 1 and np.ptp(positions) == 0:
        return f"the position is stuck at {positions[0]}"
    if np.ptp(errors):
        return f"positions run {', '.join(map(str, positions[:6]))}, ..."
    return f"positions start again at {positions[0]}" if errors[0] == -right else f"positions are off by {errors[0]:+}"
