"""`device selftest`: a tiny bundle on every route that this machine and its phone have, as one file to pass on."""

import copy
import getpass
import io
import logging
import platform
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from android_push import Phone, open_adb_backend
from android_push.failures import recent_logcat
from context_bins import Bundle, QnnRunnerError, compile_bundle, open_bundle, qnn
from context_bins.bundles.socs import DEFAULT_SOC
from context_bins.system.child import printed_by_children
from context_bins.system.progress import log
from graph_split import export
from graph_split.sample_model import write_sample_model
from parity.report.data import Report, library_versions
from parity.runs import check_run
from parity.states.genie import check_genie
from qnn_runner import Backend, HtpBackend

SELFTEST_FORMAT = 1
_PROMPT, _TOKENS = "Why is the sky so blue?", 4  # several chunks, and some steps of decoding
_SIZES: dict[str, Any] = {"shards": 2, "chunk": 8, "context": 96, "smaller_contexts": [24]}
_LOG_CHARACTERS = 8000
_WINDOWS_SOC = "sc8380xp"

Check = Callable[[], Report]
Compiled = Callable[[str, bool], Bundle]  # for a chip, and with shared weights or not


@dataclass(frozen=True)
class Route:
    name: str
    result: str  # a verdict, or "failed"
    details: list[str]
    log: str


@dataclass(frozen=True)
class Selftest:
    machine: Mapping[str, Any]
    phone: Mapping[str, Any] | None
    routes: list[Route]
    left_out: list[str]  # why a route was not tried

    @property
    def passed(self) -> bool:
        return bool(self.routes) and all(route.result == "match" for route in self.routes)

    def to_json(self) -> dict[str, Any]:
        return {"format": SELFTEST_FORMAT, "passed": self.passed} | asdict(self)


def run_selftest(open_phone: Callable[[], Phone], soc: str | None, timeout: float) -> Selftest:
    """`soc` is that of this machine's own NPU, if it has one."""
    phone, left_out = None, []
    try:
        phone = open_phone()
    except QnnRunnerError as error:
        left_out.append(f"A phone: {error}")
    if phone and not phone.sdk:
        left_out.append("qnn-net-run and Genie on the phone: pass --sdk.")
    if phone and not phone.worker:
        left_out.append("The resident worker: pass --worker.")
    if not qnn.available():
        raise QnnRunnerError("The self-test compiles a bundle, and onnxruntime-qnn has no wheel for this platform.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        source = open_bundle(export(write_sample_model(scratch / "model"), scratch / "onnx", **_SIZES))
        compiled = cache(partial(_compiled, source, timeout))
        checks = _checks_here(compiled, soc, timeout) | (_checks_on(phone, source, compiled) if phone else {})
        routes = [_tried(name, check, phone) for name, check in checks.items()]
    hide = partial(_without_names, [str(scratch), *_private_names(phone)])
    routes = [replace(each, details=[*map(hide, each.details)], log=hide(each.log)) for each in routes]
    return Selftest(_about_the_machine(), _about(phone) if phone else None, routes, [*map(hide, left_out)])


def _compiled(source: Bundle, timeout: float, soc: str, shared: bool) -> Bundle:
    out = tempfile.mkdtemp(dir=source.folder.parent)
    return open_bundle(compile_bundle(source, out, soc=soc, share_weights=shared, timeout=timeout))


def _on(backend: Backend, bundle: Bundle) -> Report:
    with backend:
        return check_run(bundle, backend, _PROMPT, _TOKENS)


def _checks_here(compiled: Compiled, soc: str | None, timeout: float) -> dict[str, Check]:
    chip = DEFAULT_SOC if qnn.is_emulated() else soc or _WINDOWS_SOC
    where = "the emulator" if qnn.is_emulated() else "this machine's NPU"

    def on_htp(shared: bool) -> Report:
        return _on(HtpBackend(chip, timeout), compiled(chip, shared))

    checks: dict[str, Check] = {
        f"HTP on {where}": partial(on_htp, False),
        f"Genie on {where}": lambda: check_genie(compiled(chip, False), _PROMPT, _TOKENS, timeout=timeout),
    }
    if not qnn.is_emulated():
        checks[f"HTP on {where}, shared weights"] = partial(on_htp, True)
    return checks


def _checks_on(phone: Phone, source: Bundle, compiled: Compiled) -> dict[str, Check]:
    without_worker = copy.copy(phone)
    without_worker.worker = None

    def over_adb(by: Phone, shared: bool) -> Report:
        bundle = compiled(phone.target(source).name, shared)
        return _on(open_adb_backend(by, bundle), bundle)

    def under_genie(shared: bool) -> Report:
        return check_genie(compiled(phone.target(source).name, shared), _PROMPT, _TOKENS, phone=phone)

    routes: dict[str, Callable[[bool], Report]] = {}
    if phone.worker:
        routes["The worker"] = partial(over_adb, phone)
    if phone.sdk:
        routes |= {"qnn-net-run": partial(over_adb, without_worker), "Genie": under_genie}
    kinds = {False: "on the phone", True: "on the phone, shared weights"}
    return {f"{name} {kinds[shared]}": partial(route, shared) for name, route in routes.items() for shared in kinds}


def _tried(name: str, check: Check, phone: Phone | None) -> Route:
    log.info("Trying: %s", name)
    with _collecting(printed_by_children) as printed:
        try:
            report = check()
            result: str = report.verdict
            details = [f"{each.message} {' '.join(each.evidence)}" for each in report.findings]
            details += [gap.message for gap in report.table.gaps] or [f"Compared: {report.table.scope}."]
        except QnnRunnerError as error:
            result, details = "failed", [str(error)]
    logcat = recent_logcat(phone.adb) if phone and result != "match" else ""
    return Route(name, result, details, (printed.getvalue() + logcat)[-_LOG_CHARACTERS:])


@contextmanager
def _collecting(logger: logging.Logger) -> Iterator[io.StringIO]:
    handler, level = logging.StreamHandler(text := io.StringIO()), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield text
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _about_the_machine() -> dict[str, Any]:
    system = {"system": f"{platform.system()} {platform.machine()}", "python": platform.python_version()}
    return system | {"qairt": qnn.qairt_version()} | library_versions()


def _about(phone: Phone) -> dict[str, Any]:
    facts = {key: value for key, value in asdict(phone.device).items() if key != "serial"}
    return facts | {"qairt": phone.sdk and phone.sdk.version}


def _private_names(phone: Phone | None) -> list[str]:
    names = [str(Path.home()), platform.node()]
    with suppress(OSError, KeyError):  # an account may have no name
        names.append(getpass.getuser())
    if phone:
        names += [phone.adb.serial, *(str(folder) for folder in (phone.sdk and phone.sdk.root, phone.worker) if folder)]
    return names


def _without_names(names: list[str], text: str) -> str:
    """adb's own errors name the devices that were not chosen."""
    text = re.sub(r"(The device|from:) (?!is\b).*?(?= is |\.$)", r"\1 [hidden]", text)
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "[hidden]", text, flags=re.IGNORECASE)
    return text
