"""After a pass, damage to any one graph or output that is larger than the stated sensitivity costs the pass."""

import itertools
import os
from functools import cache

import numpy as np
import pytest

from parity import check_dump, check_hosted, check_run, compare_bundles, diff_dumps, evaluate, fix_bundle
from qnn_runner import open_bundle
from qnn_runner.tokenizer import sample_prose
from tests.support import recipes
from tests.support.graph_faults import edited_copy
from tests.support.host import App
from tests.support.models import some_ids
from tests.support.spoiling import (
    Spoiler,
    SpoilingApp,
    SpoilingBackend,
    effect_on_outputs,
    host_kl,
    in_a_matrix,
    reversed_rows,
)

FIRST_SEED = int(os.environ.get("SOUNDNESS_SEED", 0))
PRECISIONS = ["float", "w8a16", "w4a16"]
RECIPES = [(), ("r1", "r2"), ("random_r2",), ("smoothing",), ("r3", "scalars")]
CHUNK, CONTEXT, PROMPT, ANSWER = 16, 48, 26, 4
NO_LIMIT = 10  # on the KL, so that 4-bit builds pass too
LOGITS = 0  # the place of a shard's result among its outputs


class Job:
    """One judging command on one kind of evidence. Each gives its table."""

    def __init__(self, healthy, checkpoint, scratch, seed):
        self.healthy, self.checkpoint, self.ids = healthy, checkpoint, some_ids(PROMPT, seed)
        self.folders = (scratch / str(number) for number in itertools.count())
        self.answer = some_ids(ANSWER + 1, seed + 1)[1:]

    def open(self, folder):
        return open_bundle(folder, model=self.checkpoint, verify=False)

    def app(self, folder, spoiler):
        app = SpoilingApp(folder, self.checkpoint, spoiler=spoiler)
        app.generate(self.ids, ANSWER, forced=self.answer)
        return app

    def run(self, folder, spoiler):
        return self._run(self.open(folder), spoiler).table

    def _run(self, bundle, spoiler, prompt=None):
        options = {"continuation": self.answer[:-1], "max_kl": NO_LIMIT, "repairs": False}
        return check_run(bundle, SpoilingBackend(spoiler), prompt or self.ids, ANSWER, **options)

    def hosted(self, folder, spoiler):
        return check_hosted(self.open(folder), [SpoilingBackend(spoiler)], self.ids, ANSWER, max_kl=NO_LIMIT).table

    def _dump(self, bundle, dump):
        return check_dump(bundle, dump, max_kl=NO_LIMIT, forced_tokens=True).table

    def dump(self, folder, spoiler):
        return self._dump(self.open(folder), self.app(folder, spoiler).write(next(self.folders)))

    def bare_dump(self, folder, spoiler):
        return self._dump(
            recipes.without_source(self.open(folder)), self.app(folder, spoiler).write(next(self.folders))
        )

    def logits_dump(self, folder, spoiler):
        return self._dump(self.open(folder), self.app(folder, spoiler).write_logits(next(self.folders)))

    def diff(self, folder, spoiler):
        apps = self.app(self.healthy, untouched()), self.app(folder, spoiler)
        return diff_dumps(self.open(self.healthy), *(app.write(next(self.folders)) for app in apps)).coverage

    def compare(self, folder, spoiler):
        backends = SpoilingBackend(untouched()), SpoilingBackend(spoiler)
        return compare_bundles(self.open(self.healthy), self.open(folder), backends, self.ids, ANSWER).table

    def fix(self, folder, spoiler):
        """What it mends has cost the bundle its pass too."""

        def check(bundle, prompt):
            spoiler.hits = 0
            return self._run(bundle, spoiler, prompt if not isinstance(prompt, str) else some_ids(PROMPT, 1))

        fixed = fix_bundle(self.open(folder), next(self.folders), self.ids, check=check)
        return check(self.open(folder), self.ids).table if fixed.changes else fixed.table


COMMANDS = ["run", "hosted", "dump", "bare_dump", "logits_dump", "diff", "compare", "fix"]
# Every command meets every precision and every recipe, though not in every combination.
CASES = [
    (command, PRECISIONS[(row + column) % len(PRECISIONS)], recipe)
    for row, command in enumerate(COMMANDS)
    for column, recipe in enumerate(RECIPES)
    if command != "fix" or column < len(PRECISIONS)
]


def untouched():
    return Spoiler(0, 0, 0, 0, 0)


@pytest.fixture(scope="module")
def build(checkpoint, tmp_path_factory):
    @cache
    def make(precision, recipe):
        model = recipes.Model(checkpoint(), FIRST_SEED)
        for change in recipe:
            recipes.CHANGES[change](model)
        out = tmp_path_factory.mktemp("build")
        return recipes.export_changed(model, out, precision, shards=2, chunk=CHUNK, context=CONTEXT)

    return make


def with_one_graph_damaged(healthy, out, random):
    layer, matrix, _ = recipes.draw_fault(random, 4)
    [file] = healthy.glob(f"*{random.choice(['PromptProcessor', 'TokenGenerator'])}*_{layer // 2 + 1}_*.onnx")
    return edited_copy(healthy, out, in_a_matrix(f"layers.{layer}.{matrix}", reversed_rows), file.name) / file.name


@pytest.mark.slow
@pytest.mark.parametrize(("command", "precision", "recipe"), CASES)
def test_damage_above_the_sensitivity_costs_the_pass(build, checkpoint, tmp_path, command, precision, recipe):
    seed = FIRST_SEED + CASES.index((command, precision, recipe))
    healthy, random = build(precision, recipe), np.random.default_rng(seed)
    judge = getattr(Job(healthy, checkpoint(), tmp_path, seed), command)
    table = judge(healthy, untouched())
    assert table.verdict != "diverged"
    if table.verdict != "match":  # as where only 4-bit logits show, and nothing was promised
        assert precision != "float" and command == "logits_dump"
        return

    # Logits are all that such a dump has, and builds that may be cut differently have no hidden state in common.
    shard = 2 if command == "logits_dump" else int(random.integers(1, 3))
    output = LOGITS if command == "logits_dump" else int(random.integers(command == "compare", 5))
    width = 1 if command == "logits_dump" else int(random.choice([1, CHUNK]))
    spoiler = Spoiler(shard, width, CONTEXT, output, 1.2 * table.sensitivity, seed)
    assert judge(healthy, spoiler).verdict != "match"
    assert spoiler.hits

    damaged, app = with_one_graph_damaged(healthy, tmp_path / "damaged", random), App(healthy, checkpoint())
    app.generate(judge.__self__.ids, ANSWER, forced=judge.__self__.answer)
    if command != "logits_dump" and effect_on_outputs(app, damaged) > table.sensitivity:
        assert judge(damaged.parent, untouched()).verdict != "match"


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "recipe"), list(zip([*PRECISIONS, *PRECISIONS], RECIPES, strict=False)))
def test_a_graph_that_loses_more_than_the_limit_fails_eval(build, checkpoint, tmp_path, precision, recipe):
    healthy, random = build(precision, recipe), np.random.default_rng(FIRST_SEED + RECIPES.index(recipe))

    def evaluation(folder):
        bundle = open_bundle(folder, model=checkpoint(), verify=False)
        return evaluate(bundle, SpoilingBackend(untouched()), sample_prose(), 40)

    limit = 1.2 * evaluation(healthy).kl + 1e-6
    assert evaluation(healthy).table(limit, None).verdict == "match"
    damaged = with_one_graph_damaged(healthy, tmp_path / "damaged", random)
    prompt = 1 if "Token" in damaged.name else 32
    if host_kl(damaged.parent, checkpoint(), some_ids(32), prompt) > 2 * limit:
        assert evaluation(damaged.parent).table(limit, None).verdict != "match"
