"""Seeded host apps whose cache has a history: drafts, several requests, eviction and context shifts.

They share no code with the product. They drive bundles in the current layout, with a chunk of 8 and a context of 48
or a little more, of models whose every layer sees the whole context.
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.history_engine import Conventions
from tests.support.history_faults import DRAFTS, EVICTIONS, FAULTS, SHIFTS
from tests.support.history_host import Host, pick

REQUESTS = ("shared-prefix", "regenerate", "abandoned-request")
BEHAVIOURS = ("loaded-cache", *DRAFTS, *REQUESTS, *SHIFTS, *EVICTIONS)

SMALLEST_EFFECT = 0.05  # of a fault on the logits, at its first step
ATTEMPTS = 50


def draw_conventions(random):
    layout = pick(random, "left", "right", "ring")
    return Conventions(
        pad_left=pick(random, False, True),
        pad_id=pick(random, 0, 2, 4),
        pad_positions=pick(random, "zero", "counted", "nearest"),
        pad_masks=pick(random, "blocked", "causal", "self", "nearest"),
        layout=layout,
        one_size=pick(random, False, layout != "right"),
        moves_rows=pick(random, False, True) if layout == "left" else layout == "right",
        leaves_holes=pick(random, False, True),
        filler=pick(random, "zeros", "stale", "junk"),
        blocked=pick(random, -100.0, -1000.0),
        truncate=pick(random, False, True),
        temperature=pick(random, 0.0, 0.0, 0.7, 1.0),
    )


@dataclass(frozen=True)
class Truth:
    step: int
    shard: int
    causes: frozenset


@dataclass(frozen=True)
class History:
    steps: list
    behaviours: tuple
    conventions: Conventions
    truth: Truth | None = None

    def write(self, folder):
        for index, step in enumerate(self.steps):
            for shard, call in enumerate(step.calls, 1):
                for side, tensors in (("in", call.inputs), ("out", call.outputs)):
                    place = Path(folder) / f"step_{index:04}" / f"shard_{shard}" / side
                    place.mkdir(parents=True, exist_ok=True)
                    for name, values in tensors.items():
                        values.tofile(place / f"{name.replace('/', '_')}.raw")
        return folder


def play(bundle_folder, checkpoint_folder, seed, behaviours=None, fault=None):
    """One app's run. A draw in which the fault would not show in the logits is passed over for the next."""
    mistake = FAULTS[fault] if fault else None
    for attempt in range(ATTEMPTS):
        random = np.random.default_rng([seed, attempt])
        conventions = draw_conventions(random)
        if mistake and not mistake.suits(conventions):
            continue
        plan = draw_plan(random, behaviours, mistake)
        app = (Path(bundle_folder), checkpoint_folder, conventions)
        healthy = Host(*app, copy.deepcopy(random)).act(plan)
        if mistake is None:
            return History(healthy, plan, conventions)
        faulty = Host(*app, random, mistake).act(plan)
        step, shard = first_difference(healthy, faulty)
        if step is not None and np.abs(healthy[step].logits - faulty[step].logits).max() > SMALLEST_EFFECT:
            return History(faulty, plan, conventions, Truth(step, shard, frozenset(mistake.causes)))
    raise ValueError(f"{fault} did not move this model's logits in {ATTEMPTS} draws")


def draw_plan(random, behaviours, fault):
    """Behaviours, in an order in which one app can show them all."""
    names = list(dict.fromkeys(behaviours or ()))
    unknown = set(names) - set(BEHAVIOURS)
    if unknown:
        raise ValueError(f"unknown behaviours {sorted(unknown)}; choose from {BEHAVIOURS}")
    if fault and not set(names) & set(fault.needs):
        names.append(pick(random, *fault.needs))
    wanted = random.integers(1, 4) if behaviours is None else 0
    when_full = {*SHIFTS, *EVICTIONS}
    while len(names) < wanted:
        # An app has one way of dealing with a full cache.
        taken = when_full.union(names) if when_full.intersection(names) else names
        names.append(pick(random, *(name for name in BEHAVIOURS if name not in taken)))
    rank = {"loaded-cache": 0} | dict.fromkeys(SHIFTS, 2) | dict.fromkeys(EVICTIONS, 4)
    rank[pick(random, *DRAFTS)] = 3  # there is room for one kind of draft after a shift
    random.shuffle(names)
    return tuple(sorted(names, key=lambda name: rank.get(name, 1)))


def first_difference(healthy, faulty):
    for index, (good, bad) in enumerate(zip(healthy, faulty, strict=False)):
        for shard, (good_call, bad_call) in enumerate(zip(good.calls, bad.calls, strict=True), 1):
            pairs = zip(what_matters(good_call, good.rows), what_matters(bad_call, bad.rows), strict=True)
            if not all(np.array_equal(*pair) for pair in pairs):
                return index, shard
    return None, None


def what_matters(call, rows):
    """A call's inputs, less its pad rows and the slots that no real row sees."""
    mask = call.part.decode("attention_mask", call.inputs["attention_mask"])[0, 0, rows]
    seen = (mask[:, : -call.part.width] > -1).any(axis=0)
    for name, values in call.inputs.items():
        if name.startswith("past_"):
            yield values.compress(seen, axis=3 if "key" in name else 2)
        else:
            yield values.take(rows, axis=1 if name == call.part.entry else 2)
