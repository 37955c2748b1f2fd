import os
import subprocess
import sys

import pytest

from context_bins.system import cache


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("QNN_RUNNER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("QNN_RUNNER_CACHE_GB", "2.5e-6")
    return tmp_path / "cache"


def store(digit):
    """1,000 bytes, last used at a time that grows with the digit."""
    with cache.writing(path := cache.entry_path("binaries", str(digit) * 64).with_suffix(".bin")) as scratch:
        scratch.write_bytes(bytes(1000))
        os.utime(scratch, (digit, digit))
    return path


def kept(folder):
    return sorted(int(path.name[0]) for path in folder.glob("binaries/*.bin"))


def test_the_least_recently_used_go_first(folder):
    for digit in (2, 1, 3):
        store(digit)
    assert kept(folder) == [2, 3]


def test_what_another_process_uses_stays_until_it_ends(folder):
    script = (
        "import sys, pathlib, context_bins.system.cache as cache\n"
        "cache.hold(pathlib.Path(sys.argv[1])); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, store(1)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:
        user.stdout.readline()
        store(2)
        cache.clear()
        assert kept(folder) == [1]
        user.communicate(b"\n")
    cache.clear()
    assert not list(folder.glob("binaries/*"))


def test_a_failed_write_leaves_nothing(folder):
    with pytest.raises(KeyboardInterrupt), cache.writing(cache.entry_path("reference", "a" * 64)) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert not list(folder.glob("reference/*"))


def test_clearing_leaves_other_peoples_files(cli, folder):
    (theirs := store(1).with_name("model.bin")).write_text("mine")
    assert cli("cache", "info", "--json").json["sizes"]["binaries"] == 1000
    assert cli("cache", "clear").status == 0
    assert list(folder.glob("binaries/*")) == [theirs]


def test_two_processes_compile_at_once_into_a_cache_that_is_too_small(htp, cli, exported, folder):
    arguments = ["run", exported(shards=1), "--ids", "1,50", "-n", "2"]
    command = [sys.executable, "-m", "qnn_cli", *arguments, "--backend", "htp"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert [each.communicate()[0] for each in both] == [cli(*arguments).out] * 2
    assert len(list(folder.glob("binaries/*.bin"))) == 2
    cache.trim()
    assert not list(folder.glob("binaries/*"))
