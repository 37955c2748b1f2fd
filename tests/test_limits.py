"""Input far past any limit ends in a clear refusal, or uses only what it needs: in a process with 3 GB of addresses."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from context_bins import compile_bundle, open_bundle
from tests.conftest import Result

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the address space is limited with ulimit")


@pytest.fixture
def confined(tmp_path):
    def run(*arguments):
        command = ["sh", "-c", 'ulimit -v 3000000 && exec "$@"', "sh", sys.executable, "-m", "qnn_cli"]
        # Each thread reserves addresses, so their number must not depend on the machine.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS", "MALLOC_ARENA_MAX"), "2")
        ended = subprocess.run(
            [*command, *map(str, arguments)], cwd=tmp_path, env=os.environ | threads, capture_output=True, text=True
        )
        return Result(ended.returncode, ended.stdout, ended.stderr)

    return run


@pytest.fixture(scope="module")
def huge_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "huge.txt"
    path.write_text("why is the sea so " * (51_000_000 // 18))
    return path


def edited_copy(folder, file, change, to):
    path = shutil.copytree(folder, to) / file
    keys = json.loads(path.read_text())
    change(keys)
    path.write_text(json.dumps(keys))
    return to


@pytest.mark.parametrize("command", ["run", "parity"])
def test_a_huge_prompt(confined, exported, huge_text, command):
    assert confined(command, exported(), "--prompt-file", huge_text).refused("too long")


def test_a_huge_prompt_or_output_to_audit(cli, checkpoint, huge_text):
    assert cli("audit", checkpoint(), "--prompt-file", huge_text, "--output", "so").refused("too long")
    assert cli("audit", checkpoint(), "-p", "why", "--output-file", huge_text).refused("too long")


def test_only_the_start_of_a_huge_text_is_tokenized(confined, exported, huge_text):
    assert confined("eval", exported(), "--text", huge_text, "-n", 20, "--threads", 1, "--json").json["tokens"] == 19


def test_a_huge_text_to_score_whole(confined, exported, huge_text):
    assert confined("eval", exported(), "--text", huge_text).refused("-n")


def test_a_huge_number_of_tokens_ends_with_the_context(confined, exported):
    report = confined("parity", exported(), "--ids", "1,2,3", "-n", 10**9, "--threads", 1, "--json").json
    assert report["verdict"] == "match"


def test_a_huge_number_of_tokens_in_other_commands(cli, exported):
    assert cli("run", exported(), "--ids", "1,2,3", "-n", 10**9).status == 0
    assert cli("compare", exported(), exported(), "--ids", "1,2,3", "-n", 10**9).status == 0
    assert cli("bench", exported(), "--tg", 10**9).refused("context")
    assert cli("bench", exported(), "--pp", 10**9).refused("context")


@pytest.mark.parametrize("key", ["num_hidden_layers", "head_dim", "hidden_size", "vocab_size"])
def test_a_huge_size_in_a_config(confined, cli, checkpoint, exported, tmp_path, key):
    model = edited_copy(checkpoint(), "config.json", lambda keys: keys.update({key: 10**9}), tmp_path / "model")
    assert confined("export", model, "-o", "out").refused("config.json", key)
    assert cli("parity", exported(), "--model", model).refused("config.json", key)
    assert cli("audit", model, "-p", "why", "--output", "so").refused("config.json", key)


def test_an_infinite_theta(cli, exported, tmp_path):
    def change(keys):
        keys["settings"]["rope"]["rope_theta"] = float("inf")

    assert cli("run", edited_copy(exported(), "bundle.json", change, tmp_path / "b"), "--ids", 1).refused("rope_theta")


def test_a_negative_size_of_a_file(cli, exported, tmp_path):
    def change(keys):
        next(iter(keys["files"].values()))["size"] = -1

    assert cli("run", edited_copy(exported(), "bundle.json", change, tmp_path / "b"), "--ids", 1).refused("size")


@pytest.mark.parametrize("size", [-8, 10**12])
def test_an_impossible_size_of_a_tensor(cli, htp, exported, tmp_path, size):
    def change(keys):
        keys["graphs"][0]["inputs"][-1]["shape"][0] = size

    binaries = compile_bundle(open_bundle(exported()), tmp_path / "binaries")
    assert cli("run", edited_copy(binaries, "bundle.json", change, tmp_path / "b"), "--ids", 1).refused("shape")
