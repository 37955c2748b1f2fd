"""`device check`: what would stop a bundle on this phone, found before gigabytes move."""

import re
from collections.abc import Iterator

from android_push.phone import RUNTIME, Phone, bundle_files
from android_push.sdk import Sdk, version_of, version_text
from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import find_genie_configs
from context_bins.bundles.socs import find_soc, require_soc
from context_bins.contract.graphs import Binary
from context_bins.findings import Finding

_MAX_CONTEXT_BYTES = 4e9
_SHARED_STORAGE = re.compile(r"/(sdcard|storage|mnt/sdcard|data/media)/")

Result = tuple[bool, Finding]  # True for a finding, False for a note


def check_device(phone: Phone, bundle: Bundle) -> tuple[list[Finding], list[Finding]]:
    """The findings and the notes."""
    files, binaries = bundle_files(bundle), [graph.binary for graph in bundle.graphs if graph.binary]
    hexagon = phone.target(bundle).hexagon
    runtime = {remote: path for remote, path in phone.runtime_files(hexagon).items() if path.exists()}
    results = [
        *_chip(phone, binaries),
        *versions(phone.sdk, binaries),
        *_libraries(phone, hexagon, set(runtime)),
        *_memory(phone, bundle, binaries),
        *_space(phone, sum(path.stat().st_size for path in phone.outdated(files | runtime).values())),
        *_storage(phone, bundle),
    ]
    return [each for stops, each in results if stops], [each for stops, each in results if not stops]


def _problem(message: str, fix: str) -> Result:
    return True, Finding(message, "backend", fix=fix)


def _note(message: str, fix: str | None = None) -> Result:
    return False, Finding(message, "backend", fix=fix)


def _chip(phone: Phone, binaries: list[Binary]) -> Iterator[Result]:
    chip = require_soc(phone.soc) if phone.soc else find_soc(phone.device.chip)
    targets = {find_soc(binary.soc_model) for binary in binaries}
    if chip is None or None in targets:
        yield _note(
            f"Not checked: {'the chip of this phone' if chip is None else 'the target of the binaries'} is unknown."
        )
    if chip is None:
        return
    for target in (target for target in targets if target and target.model != chip.model):
        message = (
            f"The binaries are for {target.name} (Hexagon v{target.hexagon}), and the phone has "
            f"{chip.name} (v{chip.hexagon})."
        )
        yield (_note if target.hexagon == chip.hexagon else _problem)(message, f"Compile with --soc {chip.name}.")


def versions(sdk: Sdk | None, binaries: list[Binary]) -> Iterator[Result]:
    runtime = sdk.version if sdk else None
    compiler = max(filter(None, (version_of(binary.compiler) for binary in binaries)), default=None)
    if runtime is None or compiler is None:
        yield _note(f"Not checked: the version of the {'runtime' if runtime is None else 'compiler'} is unknown.")
    elif runtime < compiler:
        old, new = version_text(runtime), version_text(compiler)
        yield _problem(
            f"The runtime, QAIRT {old}, is older than the compiler, {new}. Loading fails with error 5000.",
            f"Use QAIRT {new} or later.",
        )


def _libraries(phone: Phone, hexagon: int, to_send: set[str]) -> Iterator[Result]:
    names = ("libQnnHtp.so", "libQnnSystem.so", f"libQnnHtpV{hexagon}Stub.so", f"libQnnHtpV{hexagon}Skel.so")
    if missing := [name for name in names if f"{RUNTIME}/{name}" not in to_send and not phone.has(f"{RUNTIME}/{name}")]:
        if phone.sdk:
            yield _problem(f"The SDK has no {', '.join(missing)}.", f"Use an SDK that supports Hexagon v{hexagon}.")
        else:
            yield _note(f"There is no SDK to take {', '.join(missing)} from.", "Pass --sdk or set QNN_SDK_ROOT.")


def _memory(phone: Phone, bundle: Bundle, binaries: list[Binary]) -> Iterator[Result]:
    """Each file is loaded once, however many graphs it holds. Every graph has buffers of its own."""
    sizes = {binary.path: binary.path.stat().st_size for binary in binaries}
    for path in (path for path, size in sizes.items() if size > _MAX_CONTEXT_BYTES):
        yield _problem(f"{path.name} is over 4 GB, which is reported not to load (error 1002).", "Use more shards.")
    needed = sum(sizes.values()) + sum(
        spec.nbytes for graph in bundle.graphs for spec in (*graph.inputs, *graph.outputs)
    )
    total, available = phone.device.memory, phone.device.available_memory
    if total and needed > total:
        yield _problem(
            f"The bundle needs about {needed / 1e9:.1f} GB and the phone has {total / 1e9:.1f} GB.",
            "Share weights, or use fewer bits.",
        )
    elif available and needed > available:
        yield _note(
            f"The bundle needs about {needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB are available now.",
            "Close other apps.",
        )


def _space(phone: Phone, needed: int) -> Iterator[Result]:
    if (free := phone.device.free_space) is not None and needed > free:
        yield _problem(
            f"{needed / 1e6:.0f} MB are to be sent, and the phone has {free / 1e6:.0f} MB free.",
            "Free some space, or run `device clean`.",
        )


def _storage(phone: Phone, bundle: Bundle) -> Iterator[Result]:
    paths = [
        *(name for genie in find_genie_configs(bundle.folder).own for name in genie.dialog.files or ()),
        phone.adb.script("realpath /data/local/tmp")[1].strip() + "/",
    ]
    if shared := next((path for path in paths if _SHARED_STORAGE.match(path)), None):
        message = (
            f"{shared} is on shared storage. With mmap, one report measured 0.13 tokens/s from there against 1.08 "
            f"from private storage."
        )
        yield _note(message, "Keep the binaries in the app's private storage or under /data/local/tmp.")
