"""The broken twins of the behaviours in `histories`. Each undoes or spoils what the healthy app has just done."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.history_cache import turned

DRAFTS = ("draft", "tree-draft")
SHIFTS = ("shift", "shift-keeping-first")
EVICTIONS = ("eviction", "eviction-keeping-first")


@dataclass(frozen=True)
class Fault:
    needs: tuple  # any one of these behaviours
    moment: str
    causes: tuple  # each a fair description; none where docs/causes.md has no name for the mistake
    suits: Callable  # whether an app with these conventions can make the mistake
    damage: Callable


FAULTS = {}


def fault(needs, moment, *causes, suits=lambda conventions: True):
    def register(damage):
        FAULTS[damage.__name__.replace("_", "-")] = Fault(tuple(needs), moment, causes, suits, damage)
        return damage

    return register


def moves_rows(conventions):
    return conventions.moves_rows


def restore(host, earlier, names):
    for name in names:
        host.cache.rows[name] = earlier.rows[name]


def erase(host, names):
    for name in names:
        host.cache.rows[name][:] = 0


def last_shard(host):
    return len(host.token_parts)


def leave_visible(host, before):
    restore(host, before, host.cache.names())
    host.cache.leaked = set(before.live) - set(host.cache.live)
    host.cache.end = before.end


def turn_keys(host, event, angles, adjacent=False):
    for name in host.cache.names("key"):
        host.cache.rows[name][:, event.slots] = turned(event.unturned.rows[name][:, event.slots], angles, adjacent)


@fault(DRAFTS, "rejected", "mask-alignment", "kv-stale")
def rejected_rows_visible(host, event):
    host.cache.leaked.update(event.rejected)


@fault(DRAFTS, "rejected", "position-offset")
def positions_not_rewound_after_rejection(host, event):
    host.position += len(event.rejected)


@fault(DRAFTS, "rejected", "mask-alignment", "kv-stale")
def last_accepted_row_dropped(host, event):
    host.cache.live.pop()


@fault(DRAFTS, "drafted", "mask-alignment")
def draft_not_causal(host, event):
    event.batch.sees[:] = True


@fault(["tree-draft"], "drafted", "mask-alignment")
def tree_siblings_see_each_other(host, event):
    event.batch.sees = np.tri(len(event.batch.ids), dtype=bool)


@fault(["tree-draft"], "drafted", "position-offset")
def tree_positions_count_rows(host, event):
    event.batch.positions = host.position + np.arange(len(event.batch.ids))


@fault(["tree-draft"], "verified", "kv-stale", "kv-shifted", "mask-alignment")
def tree_keeps_first_rows(host, event):
    """As many rows as were accepted, but from the top of the batch."""
    if len(event.accepted) < 3:
        return  # the root and one wrong child are a path too, and no dump could tell that from sampling
    path = [event.slots[row] for row in event.accepted]
    for rows in host.cache.rows.values():
        rows[:, path] = rows[:, event.slots[: len(path)]]


@fault(["shared-prefix"], "rewound", "kv-stale")
def prefix_values_lost(host, event):
    erase(host, host.cache.names("value"))


@fault(["shared-prefix"], "rewound", "kv-stale")
def prefix_lost_in_last_shard(host, event):
    erase(host, host.cache.names(shard=last_shard(host)))


@fault(["shared-prefix"], "rewound", "kv-stale", "mask-alignment")
def old_tail_visible(host, event):
    leave_visible(host, event.before)


@fault(["shared-prefix"], "rewound", "position-offset")
def positions_restart_after_prefix(host, event):
    host.position = 0


@fault(["shared-prefix", "regenerate"], "rewound", "position-offset")
def positions_run_on_after_rewind(host, event):
    host.position = event.position


@fault(["regenerate"], "rewound", "kv-stale", "mask-alignment")
def regenerate_sees_old_rows(host, event):
    leave_visible(host, event.before)


@fault(["abandoned-request"], "rewound", "kv-stale", "mask-alignment")
def abandoned_rows_visible(host, event):
    leave_visible(host, event.before)


@fault(["loaded-cache"], "loaded", "position-offset")
def loaded_positions_start_at_zero(host, event):
    host.position = 0


@fault(["loaded-cache"], "loaded", "kv-stale")
def last_shard_not_loaded(host, event):
    erase(host, host.cache.names(shard=last_shard(host)))


@fault(["loaded-cache"], "loaded", "kv-swapped")
def loaded_keys_and_values_swapped(host, event):
    rows = host.cache.rows
    for key, value in zip(sorted(host.cache.names("key")), sorted(host.cache.names("value")), strict=True):
        rows[key], rows[value] = rows[value], rows[key]


@fault(["loaded-cache"], "loaded", "kv-order")
def loaded_layers_reversed(host, event):
    for kind in ("key", "value"):
        names = sorted(host.cache.names(kind))
        layers = [host.cache.rows[name] for name in names]
        host.cache.rows.update(zip(names, reversed(layers), strict=True))


@fault(EVICTIONS, "evicted", "kv-shifted", "kv-stale", suits=moves_rows)
def keys_rolled_but_not_values(host, event):
    for name in host.cache.names("value"):
        older = host.cache.live[:-1]
        host.cache.rows[name][:, older] = event.before.rows[name][:, older]


@fault(EVICTIONS, "evicted", "kv-stale", suits=lambda conventions: not conventions.moves_rows)
def keys_overwritten_but_not_values(host, event):
    restore(host, event.before, host.cache.names("value"))


@fault(EVICTIONS, "evicted", "kv-stale")
def full_cache_not_written(host, event):
    host.cache = event.before


@fault(EVICTIONS, "evicted", "position-offset")
def positions_stuck_when_full(host, event):
    host.position = len(host.cache.live)


@fault(SHIFTS, "shifted", "position-offset")
def shift_keys_not_turned(host, event):
    restore(host, event.unturned, host.cache.names("key"))


@fault(SHIFTS, "shifted", "position-offset", "kv-stale")
def shift_skips_last_shard(host, event):
    restore(host, event.unturned, host.cache.names("key", last_shard(host)))


@fault(SHIFTS, "shifted", "position-offset")
def shift_wrong_direction(host, event):
    turn_keys(host, event, event.count * host.frequencies)


@fault(SHIFTS, "shifted", "rope-theta")
def shift_wrong_base(host, event):
    exponents = -np.arange(len(host.frequencies)) / len(host.frequencies)
    base = 500_000.0 if np.allclose(host.frequencies, 10_000.0**exponents) else 10_000.0
    turn_keys(host, event, -event.count * base**exponents)


@fault(SHIFTS, "shifted", "rope-pairing")
def shift_wrong_pairing(host, event):
    turn_keys(host, event, -event.count * host.frequencies, adjacent=True)


@fault(SHIFTS, "shifted", "position-offset")
def shift_positions_not_lowered(host, event):
    host.position += event.count


@fault(SHIFTS, "shifted", "kv-shifted", "kv-stale", suits=moves_rows)
def shift_values_not_moved(host, event):
    restore(host, event.before, host.cache.names("value"))


@fault(SHIFTS, "shifted")
def shift_turns_values_too(host, event):
    for name in host.cache.names("value"):
        values = host.cache.rows[name]
        values[:, event.slots] = turned(values[:, event.slots], -event.count * host.frequencies)
