"""Wrong cos and sin tables, or wrong position ids."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.settings import Rope
from parity.causes.registry import Explanation, Proof
from parity.causes.symptoms.inputs import WrongInput
from parity.compare.inputs.entries import position_offset, table_tolerance
from parity.reference.rotary import Rotary, Tables, nearest_positions

_ROWS = 256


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
        nearest = nearest_positions(tables, *self.fed, self.call.graph.context)[0]
        offset = nearest[0] - self.tokens[0] if self.offset is None else self.offset
        graph = self.call.graph
        for positions in (self.tokens + offset, nearest):
            pairs = zip((graph.cos, graph.sin), self.fed, tables(positions), strict=True)
            if all(
                _close(fed, made.clip(*spec.limits) if spec else made, table_tolerance(spec, made, positions))
                for spec, fed, made in pairs
            ):
                return positions
        return None

    def prove(self, tables: Tables, mistakes: int = 1) -> Proof | None:
        """The host's offset was read off the model's tables, and under these its first row may be another position."""
        offsets = dict.fromkeys((self.offset, position_offset([self.view], tables)))
        readings = (replace(self, offset=offset) for offset in offsets if offset is not None or self.offset is None)
        proofs = (reading._prove_at_offset(tables, mistakes) for reading in readings)
        return max(filter(None, proofs), key=lambda proof: proof.strength, default=None)

    def _prove_at_offset(self, tables: Tables, mistakes: int) -> Proof | None:
        """Tables that only fit at other positions need that as a second mistake."""
        if (positions := self.positions(tables)) is None:
            return None
        evidence = f"Tables made that way equal the fed ones in all {self.pairs} pairs of {len(self.tokens)} token(s)."
        also = () if self.counts_rightly(positions) else (self.miscounting(positions),)
        return Proof(evidence, (-mistakes - len(also),), also)

    def counts_rightly(self, positions: Array) -> bool:
        return not self._errors(positions).any()

    def miscounting(self, positions: Array) -> Explanation:
        errors = self._errors(positions)
        first = int(np.flatnonzero(errors)[0])
        token, fed, error = int(self.tokens[first]), int(positions[first]), int(errors[first])
        if len(positions[first:]) > 1 and np.ptp(positions[first:]) == 0:
            how = f"the position is stuck at {fed}"
        elif np.ptp(errors[first:]) == 0:
            how = (
                f"positions "
                f"{f'start again at {fed}' if fed == positions[first] - error - token else f'are off by {error:+}'}"
            )
        else:
            how = f"positions run {', '.join(map(str, positions[first : first + 6]))}, ..."
        return Explanation(
            f"From token {token} on, {how}: that token is fed position {fed} and should have {fed - error}.",
            "Give each token the number of real tokens before it, in prompt chunks and decoding alike. Do "
            "not count pads.",
            Proof(f"Each of {len(positions)} fed row(s) is exactly the row of a whole position.", (-1,)),
            {"offset": error, "first_token": token},
            cause="position-offset",
            origin="host",
        )

    def _errors(self, positions: Array) -> Array:
        shifts = positions - self.tokens
        return np.asarray(shifts - (shifts[0] if self.offset is None else self.offset))

    @cached_property
    def _frequencies(self) -> Array:
        """Measured: roughly from the turn between neighbouring tokens, then finely from every second row."""
        cos, sin = (np.nan_to_num(table).astype(np.float64) for table in self.fed)
        turns = cos + 1j * sin
        ticks = np.angle(turns[1:] * turns[:-1].conj())[np.diff(self.tokens) == 1]
        ticks = ticks[np.abs(ticks[:, 0]) > 1e-3]
        if len(ticks):
            rough = np.sort(ticks, axis=0)[np.abs(np.sort(ticks[:, 0]) - self.model.frequencies[0]).argmin()]
            rough = ticks[np.abs(ticks[:, 0] - rough[0]) < 1e-2].mean(axis=0)
        else:  # a single row: each pair turns at most as far as the one before it
            position = max(self.tokens[0] + (self.offset or 0), 1)
            rough = np.unwrap(np.angle(turns[0])[::-1])[::-1] / position
        positions = nearest_positions(Rotary(rough).tables, cos, sin, self.call.graph.context)[0][::-2, None]
        left = np.angle(turns[::-2] * np.exp(-1j * positions * rough))
        return np.asarray(rough + (left * positions).sum(axis=0) / max((positions**2).sum(), 1))


def _close(fed: Array, made: Array, tolerance: Array) -> bool:
    return bool((np.abs(fed - made) <= tolerance).all())
