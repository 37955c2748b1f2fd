"""What a phone says about itself. Whatever cannot be read is None."""

import re
from dataclasses import dataclass

from android_push.adb import QUICK, Adb, attached
from context_bins.bundles.socs import find_soc
from context_bins.findings import QnnRunnerError

SCRATCH = "/data/local/tmp"


@dataclass(frozen=True)
class Device:
    serial: str
    state: str
    chip: str | None = None
    hexagon: int | None = None
    memory: int | None = None  # bytes
    available_memory: int | None = None
    free_space: int | None = None


def list_devices(timeout: float = QUICK) -> list[Device]:
    devices = []
    for serial, state in attached(timeout).items():
        try:
            devices.append(read_device(Adb(serial, timeout)) if state == "device" else Device(serial, state))
        except QnnRunnerError:
            devices.append(Device(serial, "not answering"))
    return devices


def read_device(adb: Adb) -> Device:
    status, output = adb.script("getprop ro.soc.model")
    chip = output.strip().lower() if status == 0 and output.strip() else None
    soc = find_soc(chip)
    memory = {
        key: int(size) * 1024 for key, size in re.findall(r"(\w+):\s+(\d+) kB", adb.script("cat /proc/meminfo")[1])
    }
    return Device(
        adb.serial,
        "device",
        soc.name if soc else chip,
        soc.hexagon if soc else None,
        memory.get("MemTotal"),
        memory.get("MemAvailable"),
        free_space(adb),
    )


def free_space(adb: Adb) -> int | None:
    # The phone's shell has 32-bit arithmetic, so the two are multiplied here.
    found = re.fullmatch(r"(\d+) (\d+)", adb.script(f"stat -f -c '%a %S' {SCRATCH}")[1].strip())
    return int(found[1]) * int(found[2]) if found else None
