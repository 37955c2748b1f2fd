"""Nothing of the user's is replaced or deleted, and nothing of ours is left behind."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from html import unescape

import psutil
import pytest

from context_bins import QnnRunnerError
from context_bins.system.output import staged
from tests.support.models import some_ids

SIZES = ["--shards", 2, "--chunk", 8, "--context", 32]
IDS = ["--ids", some_ids(9), "-n", 2]


def command(*words):
    return [sys.executable, "-m", "qnn_cli", *map(str, words)]


def hidden_in(folder):
    return sorted(path.name for path in folder.glob(".*"))


def test_an_edited_config_of_a_compile_is_kept(cli, htp, exported, tmp_path):
    assert cli("compile", exported(shards=1), "-o", "bins").status == 0
    config = tmp_path / "bins/genie_config.json"
    config.write_text(edited := config.read_text().replace('"version": 1', '"version": 2', 1))
    assert cli("compile", exported(shards=1), "-o", "bins").refused("genie_config.json", "has changed")
    assert config.read_text() == edited


def test_an_edited_file_of_an_export_is_kept_and_litter_is_not(cli, checkpoint, tmp_path):
    assert cli("export", checkpoint(), "-o", "out", *SIZES).status == 0
    for name in (".DS_Store", "Thumbs.db", "._bundle.json"):
        (tmp_path / "out" / name).write_text("litter")
    assert cli("export", checkpoint(), "-o", "out", *SIZES).status == 0
    (tmp_path / "out/tokenizer_config.json").write_text("{}")
    assert cli("export", checkpoint(), "-o", "out", *SIZES).refused("tokenizer_config.json", "has changed")
    assert hidden_in(tmp_path) == []


def test_a_file_deep_in_a_record_is_kept(cli, exported, tmp_path):
    assert cli("run", exported(), *IDS, "--record", "dump").status == 0
    assert cli("run", exported(), *IDS, "--record", "dump").status == 0
    (tmp_path / "dump/step_0000/notes.txt").write_text("mine")
    assert cli("run", exported(), *IDS, "--record", "dump").refused("step_0000/notes.txt")
    assert (tmp_path / "dump/step_0000/notes.txt").read_text() == "mine"


def test_an_output_of_the_first_release_is_replaced_only_if_nothing_is_newer(tmp_path):
    def write():
        with staged(tmp_path / "out", "export") as stage:
            (stage / "a").write_text("ours")
        (tmp_path / "out/.qnn-runner").write_text(json.dumps({"command": "export", "entries": ["a"]}))

    write()
    write()
    os.utime(tmp_path / "out/a", (time.time() + 5,) * 2)
    with pytest.raises(QnnRunnerError, match="has changed"):
        write()


def test_a_second_run_into_one_folder_is_refused(cli, checkpoint, tmp_path):
    with staged(tmp_path / "out", "export") as stage:
        (stage / "first").touch()
        assert cli("export", checkpoint(), "-o", "out", *SIZES).refused("Another run is writing")
    assert (tmp_path / "out/first").exists()


def test_an_interrupt_while_the_earlier_output_is_deleted_leaves_nothing(tmp_path, monkeypatch):
    def write(text):
        with staged(tmp_path / "out", "export") as stage:
            (stage / "a").write_text(text)

    def interrupted(*_, **__):
        monkeypatch.undo()
        raise KeyboardInterrupt

    write("old")
    monkeypatch.setattr(shutil, "rmtree", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert (hidden_in(tmp_path), (tmp_path / "out/a").read_text()) == ([], "new")


def test_sigterm_cleans_up(htp, exported, tmp_path):
    running = psutil.Popen(command("compile", exported(), "-o", "bins"), cwd=tmp_path, stderr=subprocess.DEVNULL)
    while not (children := running.children()):
        assert running.poll() is None
        time.sleep(0.02)
    time.sleep(0.1)
    running.send_signal(signal.SIGTERM)
    assert running.wait(60) == 143
    assert ([*tmp_path.iterdir()], [child for child in children if child.is_running()]) == ([], [])


@pytest.mark.parametrize("writer", ["export", "compile"])
def test_a_failed_write_is_named_as_one(htp, exported, checkpoint, tmp_path, writer):
    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    words = [checkpoint(), *SIZES] if writer == "export" else [exported()]
    result = subprocess.run(
        command(writer, *words, "-o", "bins"), cwd=tmp_path, preexec_fn=small_files, capture_output=True, text=True
    )
    assert (result.returncode, "bins could not be written" in result.stderr) == (2, True), result.stderr
    assert [*tmp_path.iterdir()] == []


def test_parity_from_within_the_bundle(cli, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(exported(), tmp_path / "bundle"))
    assert cli("parity", ".", *IDS).status == 0
    assert (tmp_path / "bundle-parity-report/report.html").exists()


def test_a_project_that_is_moved_still_works(cli, checkpoint, tmp_path):
    shutil.copytree(checkpoint(), tmp_path / "here/model")
    assert cli("export", "here/model", "-o", "here/bundle", *SIZES).status == 0
    (tmp_path / "here").rename(tmp_path / "there")
    assert cli("parity", "there/bundle", *IDS).status == 0


def test_the_command_on_the_page_gives_the_same_words_again(cli, exported, tmp_path):
    prompt = "a\x1b[2J\r\n'b' \u202e$(x)"
    assert cli("parity", exported(context=96), "-p", prompt, "-n", 2).status == 0
    repeated = json.loads((tmp_path / "parity-report/report.json").read_text())["command"]
    assert repeated.isprintable()
    assert repeated in unescape((tmp_path / "parity-report/report.html").read_text())
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {repeated}"], capture_output=True, check=True).stdout
    assert prompt.encode() in words.split(b"\0")
