"""How the apps in `histories` lay out one step's inputs and call the shards."""

from dataclasses import dataclass

import numpy as np

from tests.support.host import Part, cache_key


@dataclass(frozen=True)
class Conventions:
    pad_left: bool
    pad_id: int
    pad_positions: str
    pad_masks: str
    layout: str
    one_size: bool  # token graphs use no more slots than prompt graphs have
    moves_rows: bool  # closes the gap that dropped rows leave, in place of writing new rows into it
    leaves_holes: bool  # rejected rows keep their slots until room runs out
    filler: str  # what unused slots hold
    blocked: float
    truncate: bool
    temperature: float  # 0 is greedy


@dataclass
class Batch:
    """The real rows of one step."""

    ids: list
    positions: np.ndarray
    sees: np.ndarray  # [rows, rows]


@dataclass(frozen=True)
class Call:
    part: Part
    inputs: dict
    outputs: dict


class Engine:
    """Pads a batch and takes it through the shards."""

    def __init__(self, frequencies, conventions):
        self.frequencies = frequencies
        self.conventions = conventions

    def run(self, parts, batch, cache):
        width, count = parts[0].width, len(batch.ids)
        rows = np.arange(count) + (width - count if self.conventions.pad_left else 0)
        slots = cache.view(parts[0].context - width)
        angles = np.outer(self.positions(batch, rows, width), self.frequencies)
        shared = {
            "attention_mask": self.mask(batch, rows, width, cache.visible(slots)),
            "position_ids_cos": np.cos(angles),
            "position_ids_sin": np.sin(angles),
        }
        entry = np.full(width, self.conventions.pad_id)
        entry[rows] = batch.ids
        calls = []
        for shard, part in enumerate(parts, 1):
            real = {part.entry: entry, **shared}
            for name in part.inputs.keys() - real.keys():
                past = cache.rows[shard, *cache_key(name)][:, slots]
                real[name] = past.swapaxes(1, 2) if "key" in name else past
            inputs = {name: part.encode(name, real[name], self.conventions.truncate) for name in sorted(real)}
            outputs = dict(zip(part.outputs, part.session.run(None, inputs), strict=True))
            calls.append(Call(part, inputs, outputs))
            entry = part.decode(part.exit, outputs[part.exit])[0]
        return calls, rows, entry[rows]

    def positions(self, batch, rows, width):
        nearest = np.arange(width).clip(rows[0], rows[-1])
        positions = batch.positions[nearest - rows[0]]
        beyond = np.arange(width) - nearest
        if self.conventions.pad_positions == "zero":
            return np.where(beyond == 0, positions, 0)
        if self.conventions.pad_positions == "counted":
            return (positions + beyond).clip(0)
        return positions

    def mask(self, batch, rows, width, past):
        real = np.zeros((len(rows), len(past) + width), bool)
        real[:, : len(past)] = past
        real[:, len(past) + rows] = batch.sees
        sees = {
            "blocked": np.zeros((width, len(past) + width), bool),
            "causal": np.hstack([np.tile(past, (width, 1)), np.tri(width, dtype=bool)]),
            "self": np.eye(width, len(past) + width, len(past), dtype=bool),
            "nearest": real[(np.arange(width) - rows[0]).clip(0, len(rows) - 1)],
        }[self.conventions.pad_masks]
        sees[rows] = real
        return np.where(sees, 0, self.conventions.blocked)
