"""The runtime files in the user's QAIRT SDK."""

import re
from dataclasses import dataclass
from pathlib import Path

from context_bins.findings import QnnRunnerError
from context_bins.runtimes.sdk import sdk_folder, sdk_version

NET_RUN, GENIE_RUN = "qnn-net-run", "genie-t2t-run"


@dataclass(frozen=True)
class Sdk:
    root: Path

    @property
    def version(self) -> tuple[int, ...] | None:
        return version_of(sdk_version(self.root))

    def runtime(self, hexagon: int) -> list[Path]:
        """The stub runs on the CPU and the skel on the DSP, and each Hexagon version has its own pair."""
        libraries = ("libQnnHtp.so", "libQnnSystem.so", f"libQnnHtpV{hexagon}Stub.so")
        skel = self.root / f"lib/hexagon-v{hexagon}/unsigned/libQnnHtpV{hexagon}Skel.so"
        return [
            self.root / "bin/aarch64-android" / NET_RUN,
            *(self.root / "lib/aarch64-android" / name for name in libraries),
            skel,
        ]

    def extras(self) -> list[Path]:
        """Those that only Genie needs."""
        names = (
            f"bin/aarch64-android/{GENIE_RUN}",
            "lib/aarch64-android/libGenie.so",
            "lib/aarch64-android/libQnnHtpNetRunExtensions.so",
        )
        return [self.root / name for name in names if (self.root / name).exists()]


def find_sdk(root: str | Path | None) -> Sdk | None:
    if not (root := sdk_folder(root)):
        return None
    if not (Path(root) / "lib/aarch64-android").is_dir():
        raise QnnRunnerError(
            f"{root} has no lib/aarch64-android. Point --sdk or QNN_SDK_ROOT at one version of the QAIRT SDK."
        )
    return Sdk(Path(root))


def version_text(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def version_of(text: str | None) -> tuple[int, ...] | None:
    found = re.search(r"(\d+)\.(\d+)", text or "")
    return (int(found[1]), int(found[2])) if found else None
