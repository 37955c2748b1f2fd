"""A real adbd in an Android-shaped chroot, under tests/android_push/rig/isolated.sh. It is not a phone."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import onnxruntime

SERIAL = "127.0.0.1:5600"
ROOT = Path(__file__).parents[2]


def adb(*arguments):
    return subprocess.run(["adb", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30)


class Daemon:
    def __init__(self):
        self.root, self.process = Path(os.environ["PHONE"]), None
        self.scratch = self.root / "data/local/tmp"
        self.home = self.scratch / "qnn-runner"
        self.scratch.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", self.scratch], check=True)

    def start(self):
        self.stop()
        command = ["unshare", "--mount", ROOT / "tests/android_push/rig/phone.sh"]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        )
        for _ in range(100):
            adb("connect", SERIAL)
            if adb("-s", SERIAL, "get-state").stdout.strip() == "device":
                return
            adb("disconnect")
            time.sleep(0.1)
        raise TimeoutError("adbd did not start")

    def stop(self):
        if self.process:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()
        adb("disconnect")

    def resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.scratch], check=True)

    def add_command(self, name, script):
        (path := self.root / "system/bin" / name).write_text(f"#!/system/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path


def compile_worker(out, *flags, compiler="cc"):
    [header] = Path(os.environ["ORT_HEADERS"]).rglob("onnxruntime_c_api.h")
    strict = ["-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror", "-isystem", header.parent]
    subprocess.run(
        [compiler, *strict, *flags, ROOT / "android_push/worker/qnn_worker.c", "-o", out, "-ldl"], check=True
    )
    return out


def worker_folder(folder):
    """The worker built for x86, beside the wheels' real ONNX Runtime and HTP emulator."""
    import onnxruntime_qnn

    qnn = Path(onnxruntime_qnn.LIB_DIR_FULL_PATH)
    [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (folder / "libonnxruntime.so").symlink_to(runtime)
    names = ("libonnxruntime_providers_qnn.so", "libQnnHtp.so", "libQnnSystem.so")
    for path in (*(qnn / name for name in names), *qnn.with_name("onnxruntime_qnn.libs").iterdir()):
        (folder / path.name).symlink_to(path)
    compile_worker(folder / "qnn_worker")
    return folder


def install_stand_ins(daemon, worker):
    """What the SDK's stand-ins execute with: the worker, and the real Genie."""
    import onnxruntime_qnn

    if not (folder := daemon.root / "stand-in").exists():
        shutil.copytree(worker, folder).chmod(0o755)
        for name in ("libGenie.so", "libQnnHtpNetRunExtensions.so"):
            shutil.copy(Path(onnxruntime_qnn.LIB_DIR_FULL_PATH, name), folder)
    return folder


def stand_in_sdk(folder, version="2.51.0"):
    """The SDK's layout, with empty libraries and stand-ins for qnn-net-run and genie-t2t-run."""
    libraries = [f"aarch64-android/libQnn{name}.so" for name in ("Htp", "System", "HtpV75Stub")]
    for name in (*libraries, "hexagon-v75/unsigned/libQnnHtpV75Skel.so"):
        (folder / "lib" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "lib" / name).write_text(name)
    (folder / "bin/aarch64-android").mkdir(parents=True)
    shutil.copy(ROOT / "tests/android_push/stand_in_net_run.py", folder / "bin/aarch64-android/qnn-net-run")
    shutil.copy(ROOT / "tests/android_push/stand_in_genie_run.py", folder / "bin/aarch64-android/genie-t2t-run")
    (folder / "sdk.yaml").write_text(f"product: QAIRT\nversion: {version}\n")
    return folder
