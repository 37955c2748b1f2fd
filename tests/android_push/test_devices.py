import os
import re
import shutil
import signal
import threading
import time
from dataclasses import replace

import pytest

from android_push import Phone, check_device
from android_push.failures import explain_failure
from android_push.phone import HOME
from qnn_runner import QnnRunnerError
from tests.support.phone import SERIAL, adb, stand_in_sdk


@pytest.fixture
def chip(daemon):
    """A stand-in for getprop, which only Android has."""
    yield lambda name: daemon.add_command("getprop", f"echo {name}")
    (daemon.root / "system/bin/getprop").unlink(missing_ok=True)


def test_list(cli, chip):
    [device] = cli("device", "list", "--json").json["devices"]
    assert (device["serial"], device["chip"], device["hexagon"]) == (SERIAL, None, None)
    assert min(device["memory"], device["free_space"]) > 2**31
    assert "unknown" in cli("device", "list").out
    chip("SM8750P")
    assert cli("device", "list").out.split()[-7:-4] == ["device", "sm8750", "v79"]


def test_push_sends_only_what_changed_and_clean_removes_only_ours(cli, daemon, compiled, tmp_path):
    bundle = shutil.copytree(compiled, tmp_path / compiled.name)
    cli("device", "clean")
    (daemon.scratch / "theirs").touch()
    first = cli("device", "push", bundle, "--json")
    there = daemon.root / first.json["folder"][1:]
    assert "without QNN's libraries" in first.err
    assert all((there / path.name).read_bytes() == path.read_bytes() for path in bundle.glob("*.bin"))
    assert cli("device", "push", bundle, "--json").json["bytes_sent"] == 0
    config, before = bundle / "genie_config.json", (bundle / "genie_config.json").stat()
    config.write_text(config.read_text().replace("42", "43"))
    os.utime(config, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cli("device", "push", bundle, "--json").json["bytes_sent"] == before.st_size
    cli("device", "push", bundle, "--sdk", stand_in_sdk(tmp_path / "sdk"))
    assert {"libQnnHtpV75Stub.so", "libQnnHtpV75Skel.so", "qnn-net-run"} < {
        p.name for p in (daemon.home / "runtime").iterdir()
    }
    assert cli("device", "clean").status == 0
    assert not daemon.home.exists() and (daemon.scratch / "theirs").exists()


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_daemon_mid_push(daemon, tmp_path, sent):
    (large := tmp_path / "large").write_bytes(os.urandom(1 << 20) * 300)

    def strike():
        partial, deadline = daemon.home / ".large.partial", time.monotonic() + 20
        while not (partial.exists() and partial.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.002)
        daemon.process.send_signal(sent)

    threading.Thread(target=strike).start()
    with pytest.raises(QnnRunnerError, match="adb devices"):
        Phone(timeout=4).push({f"{HOME}/large": large})
    assert not (daemon.home / "large").exists()
    daemon.start()
    Phone().push({f"{HOME}/large": large})
    assert (daemon.home / "large").read_bytes() == large.read_bytes()
    Phone().clean()


def test_a_full_disk(cli, daemon, compiled, tmp_path):
    cli("device", "clean")
    daemon.resize("200k")
    try:
        assert "MB free" in cli("device", "check", compiled, "--json").json["findings"][0]["message"]
        assert cli("device", "push", compiled).refused("Free some space")
        with pytest.raises(QnnRunnerError, match="disk is full"):  # it filled up after the check
            Phone().adb.transfer("push", compiled / "TokenGenerator_1_of_2.bin", f"{HOME}/x")
    finally:
        daemon.resize("8g")
    assert cli("device", "push", compiled).status == 0


def test_no_device_and_two_devices(cli, daemon, compiled, monkeypatch):
    adb("connect", "localhost:5600")
    assert cli("device", "push", compiled).refused("More than one", "--serial", "localhost:5600")
    assert cli("device", "push", compiled, "--serial", "other").refused("other is not attached")
    assert cli("device", "push", compiled, "--serial", SERIAL).status == 0
    monkeypatch.setenv("ANDROID_SERIAL", "localhost:5600")
    assert cli("device", "clean").status == 0
    daemon.stop()
    assert cli("run", compiled, "--ids", "1", "--backend", "adb").refused("No device")


def test_an_unauthorized_device(cli, tmp_path, monkeypatch):
    """With a stand-in for adb, since the real daemon here asks for no authorization."""
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli("device", "list").refused("platform-tools")
    (tmp_path / "adb").write_text("#!/bin/sh\nprintf 'List of devices attached\\nR5CX\\tunauthorized\\n'\n")
    (tmp_path / "adb").chmod(0o755)
    assert cli("device", "clean").refused("R5CX is unauthorized", "prompt")
    assert cli("device", "list", "--json").json["devices"][0]["state"] == "unauthorized"


def test_check(cli, chip, compiled, tmp_path):
    def messages(bundle, sdk):
        report = cli("device", "check", bundle, "--sdk", sdk, "--json").json
        return [" ".join(each["message"] for each in report[kind]) for kind in ("findings", "notes")]

    cli("device", "clean")
    new, old = stand_in_sdk(tmp_path / "new"), stand_in_sdk(tmp_path / "old", "2.28.0")
    assert messages(compiled, new) == ["", "Not checked: the chip of this phone is unknown."]
    chip("SM8650")
    assert messages(compiled, new) == ["", ""]
    assert "QAIRT 2.28, is older than the compiler" in messages(compiled, old)[0]
    config = shutil.copytree(compiled, tmp_path / "b") / "genie_config.json"
    config.write_text(config.read_text().replace('"Prompt', '"/sdcard/Prompt'))
    assert "shared storage" in messages("b", new)[1]
    chip("SM8750")
    assert all(
        words in messages(compiled, new)[0] for words in ("for sm8650", "libQnnHtpV79Stub.so", "libQnnHtpV79Skel.so")
    )


@pytest.mark.parametrize(
    ("log", "words"),
    [
        (
            "[ERROR] Could not create context from binary: err 5005\nFailed to create the dialog: 14003",
            "reported.*another chip",
        ),
        (
            "Failed to create the dialog\n01-02 03:04:05.678  5000  1002 E QnnDsp: Failed to load skel, error: 4000",
            "ADSP_LIBRARY_PATH",
        ),
        ("1002 ms [ERROR] context 3 failed: err 1007", "guess.*memory"),
        (
            "Failed to create transport for device, error: 1002\nFailed to load skel, error: 1002\n"
            "Transport layer setup failed: 14001",
            "skel for this chip did not load",
        ),
        ("Unknown error 4000\nTransport layer setup failed: 14001", "skel for this chip did not load"),
        ("Failed to find available PD for contextId 1, err 1002", "over 4 GB"),
        ("starting\nerror: something new", "something new The cause is not known"),
    ],
)
def test_the_first_real_error_is_explained(log, words):
    assert re.search(words, explain_failure(log))


@pytest.mark.parametrize(("name", "hexagon"), [("SM8475", 69), ("SM8635", 73), ("SM7675", 73)])
def test_more_chips(cli, chip, name, hexagon):
    chip(name)
    assert cli("device", "list", "--json").json["devices"][0]["hexagon"] == hexagon


def test_an_unknown_chip_is_never_guessed(cli, chip, compiled):
    chip("SM9999")
    assert cli("device", "push", compiled).refused("sm9999", "--soc")
    assert cli("device", "push", compiled, "--soc", "57:v75").status == 0


def test_a_shared_file_counts_once(cli, chip, download, monkeypatch):
    chip("SM8650")
    files = sum(path.stat().st_size for path in download.folder.glob("*.bin"))
    phone = Phone()
    for memory, fits in ((1.5 * files, True), (0.9 * files, False)):
        phone.device = replace(phone.device, memory=memory)
        assert fits == (check_device(phone, download.open())[0] == [])


def test_the_selftest_with_no_phone(htp, cli, tmp_path, monkeypatch):
    """With a stand-in for adb that shows two devices."""
    monkeypatch.delenv("ANDROID_SERIAL", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "adb").write_text("#!/bin/sh\nprintf 'R5CX\\tdevice\\n10.0.0.7:5555\\tdevice\\n'\n")
    (tmp_path / "adb").chmod(0o755)
    result = cli("device", "selftest", "-o", "told.json")
    text = (tmp_path / "told.json").read_text()
    assert (result.status, text.count('"match"'), "More than one" in text) == (0, 2, True)
    assert "R5CX" not in text and "10.0.0.7" not in text
    assert cli("device", "selftest", "-o", "told.json").refused("exists already")
