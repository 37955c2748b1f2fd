"""The key and value buffers of the apps in `histories`."""

import copy

import numpy as np

from tests.support.host import cache_key


def turned(rows, angles, adjacent=False):
    """RoPE by one angle for each pair of channels. Channels beyond the rotary ones stay as they are."""
    pairs = np.arange(len(angles))
    first, second = (2 * pairs, 2 * pairs + 1) if adjacent else (pairs, pairs + len(angles))
    result = rows.copy()
    result[..., first] = rows[..., first] * np.cos(angles) - rows[..., second] * np.sin(angles)
    result[..., second] = rows[..., first] * np.sin(angles) + rows[..., second] * np.cos(angles)
    return result


class Cache:
    """Slots are taken lowest first. The layout only decides where a graph finds them: see `view`."""

    def __init__(self, token_parts, prompt_slots, conventions, random):
        self.conventions = conventions
        self.size = token_parts[0].context - 1
        self.capacity = prompt_slots if conventions.one_size else self.size
        self.ring_start = int(random.integers(self.capacity)) if conventions.one_size else 0
        self.rows = {}  # [shard, kind, layer, head] -> [heads, slots, head size]
        for shard, part in enumerate(token_parts, 1):
            for name in (name for name in part.inputs if name.startswith("past_")):
                shape = part.inputs[name].shape
                shape = (shape[0], self.size, shape[2] if "key" in name else shape[3])
                junk = conventions.filler == "junk"
                self.rows[shard, *cache_key(name)] = random.normal(size=shape) if junk else np.zeros(shape)
        self.live = []  # slots, in the order of the text
        self.holes = set()  # masked, but not free
        self.leaked = set()  # left visible by a fault
        self.end = 0  # one past the slot that the right edge shows

    def copy(self):
        return copy.deepcopy(self)

    def names(self, kind=None, shard=None):
        return [name for name in self.rows if shard in (None, name[0]) and kind in (None, name[1])]

    def view(self, count):
        """Which of our slots each of a graph's `count` slots shows."""
        slots = np.arange(count)
        if self.conventions.layout == "right":
            return (slots + self.end - count) % self.size
        if self.conventions.layout == "ring":
            return np.where(slots < self.capacity, (slots - self.ring_start) % self.capacity, slots)
        return slots

    def visible(self, slots):
        return np.isin(slots, [*self.live, *self.leaked])

    def free(self):
        return sorted(set(range(self.capacity)) - self.holes - set(self.live))

    def make_room(self, count, graph_slots):
        if len(self.free()) < count or not set(self.live) <= set(self.view(graph_slots)):
            self.compact()

    def store(self, new):
        count = next(iter(new.values())).shape[1]
        slots = self.free()[:count]
        for name, rows in new.items():
            self.rows[name][:, slots] = rows
        self.live += slots
        self.end = max(self.end, slots[-1] + 1)
        return slots

    def reject(self, slots, scattered):
        self.live = [slot for slot in self.live if slot not in slots]
        if self.conventions.leaves_holes:
            self.holes.update(slots)
        elif scattered and self.conventions.moves_rows:
            self.compact()

    def rewind(self, length):
        self.live = self.live[:length]
        self.end = max(self.live, default=-1) + 1
        self.holes = {slot for slot in self.holes if slot < self.end}
        self.leaked = set()
        self.wipe()

    def drop(self, first, count):
        del self.live[first : first + count]
        if self.conventions.moves_rows:
            self.compact()
        self.wipe()

    def compact(self):
        self.end = len(self.live)
        for rows in self.rows.values():
            rows[:, : self.end] = rows[:, self.live]
        self.live = list(range(self.end))
        self.holes, self.leaked = set(), set()

    def wipe(self):
        if self.conventions.filler == "zeros":
            for rows in self.rows.values():
                rows[:, self.free()] = 0
