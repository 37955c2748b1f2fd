"""`fix` does no harm."""

import hashlib
import json
import shutil
import stat

import numpy as np
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from context_bins import compile_bundle
from graph_split import export
from parity import check_run, fix_bundle
from parity.describe.damage import describe
from parity.describe.sample import Pair
from parity.describe.simple_maps import MAY_BE_TRAINED
from qnn_runner import OrtBackend, open_bundle
from tests.support import recipes
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import altered_checkpoint, some_ids
from tests.support.spoiling import host_kl, reversed_rows

pytestmark = pytest.mark.slow

IDS = ["--ids", some_ids(21), "-n", 4]
SIZES = {"shards": 2, "chunk": 16, "context": 64}
MATRIX = "model.layers.2.mlp.down_proj.weight"
OTHER_THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def damage_behind(held, right, rounding):
    return describe(Pair(held, right, np.full(held.shape, max(rounding, 1e-3))))


def low_rank(right, random, size, rank=4):
    change = random.normal(size=(len(right), rank)) @ random.normal(size=(rank, right.shape[1]))
    return right + size * np.linalg.norm(right) / np.linalg.norm(change) * change


def two_blocks_swapped(right, _):
    return np.concatenate((right[8:16], right[:8], right[16:]))


CHANGES = {
    "transposed": lambda right, _: right.T.reshape(right.shape),
    "permuted": two_blocks_swapped,
    "zeroed": lambda right, _: right * (np.arange(len(right))[:, None] > 15),
    "rescaled": lambda right, _: 2 * right,
    "unrelated": lambda right, random: noise(2, random.integers(99))(right),
    "low rank": lambda right, random: low_rank(right, random, random.choice([0.5, 3])),
    "diffuse": lambda right, random: noise(0.5, random.integers(99))(right),
}


@pytest.mark.parametrize("kind", CHANGES)
@pytest.mark.parametrize("rounding", [0, 0.01, 0.1])
def test_a_slip_is_told_from_training(kind, rounding):
    for random in map(np.random.default_rng, range(5)):
        right = random.normal(size=(64, 96))
        held = CHANGES[kind](right, random)
        held = held + rounding * np.sign(np.abs(held)) * held.std() * random.normal(size=held.shape)
        assert damage_behind(held, right, 2 * rounding * held.std()).kind == kind


@pytest.mark.parametrize(
    "change",
    [
        lambda right, _: right * (np.abs(right) > np.median(np.abs(right))),
        lambda right, random: right * random.uniform(0.5, 1.5, (len(right), 1)),
        lambda right, random: low_rank(right, random, 0.1).T.reshape(right.shape),
        lambda right, random: low_rank(right, random, 0.1)[::-1],
        lambda right, random: 2 * low_rank(right, random, 0.02),
    ],
    ids=["pruned", "scaled by channel", "tuned and transposed", "tuned and permuted", "tuned and doubled"],
)
def test_training_is_not_taken_for_a_slip(change):
    random = np.random.default_rng(0)
    right = random.normal(size=(64, 96))
    assert damage_behind(change(right, random), right, 0).kind in MAY_BE_TRAINED


def last_layer_lora(base, out, modules):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=modules, layers_to_transform=[3], init_lora_weights=False)
    peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(out)
    return out


@pytest.mark.parametrize("modules", [["down_proj"], ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]])
@pytest.mark.parametrize("remembers_it", [True, False])
def test_an_adapter_is_kept(cli, checkpoint, tmp_path, modules, remembers_it):
    adapter = last_layer_lora(checkpoint(), tmp_path / "adapter", modules)
    bundle = export(checkpoint(), tmp_path / "bundle", adapter=adapter, **SIZES)
    if not remembers_it:
        (bundle / "bundle.json").unlink()
    arguments = [bundle, "--model", checkpoint(), *IDS]

    result = cli("fix", *arguments, "-o", "kept")
    assert (result.status, "--restore-weights" in result.out) == (1, True)
    assert contents(tmp_path / "kept") == contents(bundle)
    assert set(cli("parity", *arguments, "--json").json["planned_changes"]) == {None}
    assert cli("fix", *arguments, "--adapter", adapter, "-o", "right").status == 0

    assert cli("fix", *arguments, "--restore-weights", "-o", "restored").status == 0
    assert host_kl(tmp_path / "restored", checkpoint(), some_ids(20, 5)) < 1e-8


def test_an_adapter_that_rounding_hides_is_kept(cli, checkpoint, tmp_path):
    adapter = last_layer_lora(checkpoint(), tmp_path / "adapter", ["k_proj"])
    bundle = export(checkpoint(), tmp_path / "bundle", adapter=adapter, precision="w4a16", **SIZES)
    result = cli("fix", bundle, "--model", checkpoint(), *IDS, "--max-kl", 1e-4, "-o", "kept")
    assert (result.status, str(adapter) in result.out) == (1, True)
    assert contents(tmp_path / "kept") == contents(bundle)


@pytest.mark.parametrize("size", [0, 0.05, 1])
def test_a_sibling_with_another_theta(cli, exported, checkpoint, tmp_path, size):
    """With the very same weights, it is the bundle's theta that is wrong."""

    def tuned(_, old):
        return old + size * old.std() * torch.randn(old.shape, generator=torch.Generator().manual_seed(1))

    sibling = altered_checkpoint(checkpoint(), tmp_path / "sibling", weights=tuned, **OTHER_THETA)
    result = cli("fix", exported(**SIZES), "--model", sibling, *IDS, "-o", "fixed", "--json")
    assert (result.status, len(result.json["changes"])) == ((1, 0) if size else (0, 1))
    assert (contents(tmp_path / "fixed") == contents(exported(**SIZES))) == bool(size)


@pytest.mark.parametrize(("place", "has_config"), [(".", True), ("bins", True), (".", False), ("bins", False)])
def test_binaries_that_cannot_be_compiled_again_are_named(cli, htp, exported, checkpoint, tmp_path, place, has_config):
    healthy = shutil.copytree(exported(**SIZES), tmp_path / "healthy")
    compiled = compile_bundle(open_bundle(healthy), tmp_path / "compiled")
    (healthy / place).mkdir(exist_ok=True)
    if has_config:
        shutil.copy(compiled / "genie_config.json", healthy)
    binaries = [shutil.copy(path, healthy / place) for path in sorted(compiled.glob("*.bin"))]
    broken = edited_copy(healthy, tmp_path / "broken", change_weight(MATRIX, reversed_rows))

    result = cli("fix", broken, *IDS, "--no-verify", "-o", "fixed", "--json")
    assert (result.status, result.json["verdict"], len(result.json["changes"])) == (1, "diverged", 1)
    assert all(name.rpartition("/")[2] in result.json["unmended"][0]["finding"]["message"] for name in binaries)
    for command in (["parity"], ["fix", "-o", "same"]):
        result = cli(*command, healthy, *IDS, "--json")
        assert (result.status, "not the binaries" in result.json["coverage"]["scope"]) == (0, True)


def test_the_copy_is_faithful(cli, exported, tmp_path):
    def sums(folder):
        files = sorted(path for path in folder.glob("[!.]*.*") if path.is_file() and not path.is_symlink())
        return "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files)

    broken = edited_copy(exported(**SIZES), tmp_path / "broken", change_weight(MATRIX, reversed_rows))
    (broken / "run.sh").write_text("#!/bin/sh\n")
    (broken / "run.sh").chmod(0o755)
    (broken / "logs").mkdir()
    (tmp_path / "blob").write_text("kept elsewhere")
    links = {
        "latest": ".",
        "config.lnk": broken / "config.json",
        "gone": tmp_path / "gone",
        "notes": "../blob",
        "up": "..",
    }
    for name, target in links.items():
        (broken / name).symlink_to(target)
    (broken / "SHA256SUMS").write_text(sums(broken))

    fixed = tmp_path / "fixed"
    for _ in range(2):  # the second run replaces the first's copy
        result = cli("fix", broken, *IDS, "--no-verify", "-o", fixed)
        assert (result.status, "SHA256SUMS" in result.out) == (0, True)
    assert {path.name for path in fixed.glob("[!.]*")} == {path.name for path in broken.glob("[!.]*")}
    assert (fixed / "SHA256SUMS").read_text() == sums(fixed) != sums(broken)
    assert stat.S_IMODE((fixed / "run.sh").stat().st_mode) == 0o755
    assert [str((fixed / name).readlink()) for name in ("latest", "config.lnk")] == [".", "config.json"]
    assert ((fixed / "notes").is_symlink(), (fixed / "notes").read_text()) == (False, "kept elsewhere")


@pytest.mark.parametrize("is_broken", [True, False])
def test_the_copy_names_the_model_that_it_was_checked_against(cli, exported, checkpoint, tmp_path, is_broken):
    bundle = exported(**SIZES)
    if is_broken:
        bundle = edited_copy(bundle, tmp_path / "broken", change_weight(MATRIX, reversed_rows))
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    assert cli("fix", bundle, "--model", model, *IDS, "--no-verify", "-o", "fixed").status == 0
    assert json.loads((tmp_path / "fixed/bundle.json").read_text())["model"]["name"] == str(model)
    assert cli("parity", "fixed", *IDS).status == 0


def test_only_remedies_that_apply_are_promised(cli, exported):
    """The flag's theta is in no file."""
    report = cli("parity", exported(**SIZES), *IDS, "--rope-theta", 100, "--json").json
    assert ([finding["cause"] for finding in report["findings"]], report["planned_changes"]) == (["rope-theta"], [None])


@settings(max_examples=16)
@given(
    precision=st.sampled_from(["float", "float", "w8a16", "w4a16"]),
    changes=st.lists(st.sampled_from(sorted(CHANGES)), min_size=1, max_size=2),
    other=st.sampled_from([None, None, "theta", "epsilon", "rotated"]),
    restore_weights=st.booleans(),
    seed=st.integers(0, 9999),
)
def test_fix_never_raises_the_kl(checkpoint, tmp_path_factory, precision, changes, other, restore_weights, seed):
    scratch, model = tmp_path_factory.mktemp("x"), recipes.Model(checkpoint(), seed)
    if other == "rotated":
        recipes.r1(model)
    model.config |= {"theta": OTHER_THETA, "epsilon": {"rms_norm_eps": 0.05}}.get(other, {})
    for change in changes:
        layer, matrix, _ = recipes.draw_fault(model.random, 4)
        name = model.layers[layer] + matrix
        model.weights[name] = CHANGES[change](model.weights[name], model.random)
    folder = recipes.export_changed(model, scratch, precision, **SIZES)

    def check(bundle, prompt):
        return check_run(bundle, OrtBackend(1), prompt, 3, max_kl=10, repairs=False)

    def kl(bundle):
        """With the tables that the bundle's own settings give."""
        has_other_theta = open_bundle(bundle).rope.rope_theta == 1e4
        return host_kl(
            bundle, checkpoint(), some_ids(48, seed + 1), 24, scratch / "checkpoint" if has_other_theta else None
        )

    bundle = open_bundle(folder, model=checkpoint())
    fixed = fix_bundle(bundle, scratch / "fixed", some_ids(26, seed), check=check, restore_weights=restore_weights)
    assert kl(fixed.folder) < kl(folder) if fixed.changes else contents(fixed.folder).keys() == contents(folder).keys()
    if precision == "float":
        is_trained = {"low rank", "diffuse"} & {*changes}
        assert fixed.changes == [] if is_trained and not restore_weights else kl(fixed.folder) < 1e-6
    shutil.rmtree(scratch)
