import hashlib
import json
import shutil

import pytest

from context_bins.system.files import sha256


@pytest.fixture
def bundle(exported, tmp_path):
    return shutil.copytree(exported(), tmp_path / "bundle")


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("name", ["weights_2_of_2.data", "TokenGenerator_1_of_2.onnx"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:999]), "cut"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (flip_a_bit, "--no-verify"),
    ],
)
def test_a_damaged_file_is_named(cli, bundle, name, damage, words):
    damage(bundle / name)
    assert cli("run", bundle, "--ids", "1").refused(name, words)


def test_inspect_checks_sizes_only_and_no_verify_allows_an_edit(cli, bundle):
    flip_a_bit(bundle / "weights_1_of_2.data")
    assert cli("inspect", bundle).status == 0
    assert cli("run", bundle, "--ids", "1", "-n", 1, "--no-verify").status == 0
    (bundle / "weights_1_of_2.data").write_bytes(b"cut")
    assert cli("inspect", bundle).refused("weights_1_of_2.data")
    assert cli("run", bundle, "--ids", "1", "--no-verify").refused("weights_1_of_2.data", "cut")


def test_a_hash_is_remembered_until_the_file_changes(tmp_path, monkeypatch):
    (path := tmp_path / "large").write_bytes(bytes(2 << 20))
    first = sha256(path)
    with monkeypatch.context() as patch:
        patch.delattr(hashlib, "file_digest")
        assert sha256(path) == first
    flip_a_bit(path)
    assert sha256(path) == hashlib.sha256(path.read_bytes()).hexdigest() != first


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"format": 99}, "Upgrade"),
        ({"graphs": [{"shard": 1, "file": "../x.onnx"}]}, "outside its folder"),
        ({"files": {"/etc/hostname": {"size": 1, "sha256": ""}}}, "outside its folder"),
        ({"graphs": "none"}, "graphs"),
    ],
)
def test_a_bad_manifest_is_refused(cli, bundle, change, words):
    path = bundle / "bundle.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cli("inspect", bundle).refused("bundle.json", words)


def test_json_with_a_bom_crlf_and_unknown_keys_reads_the_same(cli, bundle):
    before, path = cli("inspect", bundle, "--json").json, bundle / "bundle.json"
    text = json.dumps(json.loads(path.read_text()) | {"comment": "mine"}, indent=1)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert cli("inspect", bundle, "--json").json == before
