"""The generator of host apps, held to transformers alone."""

import re
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests.support.foreign import with_quantized_edges
from tests.support.histories import BEHAVIOURS, FAULTS, play
from tests.support.history_host import Drop
from tests.support.models import some_ids, whole_model

ROUNDING = 1e-3


@pytest.fixture(scope="module")
def app(exported, checkpoint):
    return exported(context=48), checkpoint()


def drop_rows(model, cache, drop):
    cos, sin = model.model.rotary_emb(torch.zeros(1), torch.tensor([[-drop.count]]))
    rest = drop.first + drop.count
    for layer in cache.layers:
        later = layer.keys[:, :, rest:]
        if drop.renumbered:
            later, _ = apply_rotary_pos_emb(later, later, cos, sin)
        layer.keys = torch.cat([layer.keys[:, :, : drop.first], later], dim=2)
        layer.values = torch.cat([layer.values[:, :, : drop.first], layer.values[:, :, rest:]], dim=2)


@torch.inference_mode()
def logits_along(model, path):
    """What transformers gives at each token of a path, by the path up to there. With no drops, that is one call."""
    cache, position, length, found = transformers.DynamicCache(), 0, 0, {}
    for are_drops, items in groupby(path, key=lambda item: isinstance(item, Drop)):
        items = list(items)
        if are_drops:
            for drop in items:
                drop_rows(model, cache, drop)
                position -= drop.count if drop.renumbered else 0
        else:
            positions = position + torch.arange(len(items))[None]
            logits = model(torch.tensor([items]), position_ids=positions, cache=cache).logits[0]
            found |= {path[: length + index]: row.numpy() for index, row in enumerate(logits, 1)}
            position += len(items)
        length += len(items)
    return found


def errors(steps, checkpoint):
    """The largest error in each step's logits."""
    true = {}
    for path in sorted((path for step in steps for path in step.paths), key=len, reverse=True):
        if path not in true:
            true |= logits_along(whole_model(checkpoint), path)
    return [np.abs(step.logits - [true[path] for path in step.paths]).max() for step in steps]


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.raw")}


@pytest.mark.parametrize("behaviour", BEHAVIOURS)
def test_each_behaviour_is_healthy(app, behaviour):
    history = play(*app, seed=BEHAVIOURS.index(behaviour), behaviours=[behaviour])
    assert history.behaviours == (behaviour,)
    assert history.truth is None
    assert max(errors(history.steps, app[1])) < ROUNDING


@pytest.mark.parametrize("seed", range(100, 112))
def test_mixed_behaviours_are_healthy(app, seed):
    history = play(*app, seed)
    assert 1 <= len(history.behaviours) <= 3
    assert len(history.steps) <= 25
    assert max(errors(history.steps, app[1])) < ROUNDING


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_first_moves_the_logits_where_its_truth_says(app, fault):
    history = play(*app, seed=list(FAULTS).index(fault), fault=fault)
    *before, at_fault = errors(history.steps[: history.truth.step + 1], app[1])
    assert max(before, default=0) < ROUNDING
    assert at_fault > 10 * ROUNDING
    assert history.truth.shard == (2 if "last-shard" in fault else 1)


def test_every_behaviour_has_a_broken_twin():
    assert {name for fault in FAULTS.values() for name in fault.needs} == set(BEHAVIOURS)


def test_causes_are_documented_ones():
    table = (Path(__file__).parents[1] / "docs/causes.md").read_text()
    documented = set(re.findall(r"^\| `([\w-]+)`", table, re.MULTILINE))
    assert {cause for fault in FAULTS.values() for cause in fault.causes} <= documented


def test_a_seed_gives_one_dump_in_native_types(app, tmp_path):
    bundle = with_quantized_edges(*app, tmp_path / "bundle", some_ids(24))
    first, second = (files(play(bundle, app[1], 3, ["loaded-cache"]).write(tmp_path / name)) for name in "ab")
    assert first == second
    past = np.frombuffer(first[Path("step_0000/shard_1/in/past_key_0_in.raw")], np.uint8)
    assert past.size in (2 * 16 * 40, 2 * 16 * 47)
    assert past.std() > 0
