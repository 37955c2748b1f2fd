"""Explaining why QNN failed on a phone, from its first real error."""

import re
from contextlib import suppress

from android_push.adb import Adb
from context_bins.findings import QnnRunnerError

_MEASURED, _REPORTED, _GUESSED = (
    "measured on the emulator",
    "reported by several users",
    "only a guess from few reports",
)
_KNOWN = (
    (r"\b30010\b|get context binary info", _MEASURED, "the file is not a whole context binary. Copy it again"),
    (
        r"\b5000\b",
        _MEASURED,
        "the runtime is older than the compiler; the wrong target is reported to do this too. Run `device check`",
    ),
    (r"\b5005\b", _REPORTED, "it was built for another chip or too much VTCM, or is damaged. Compile it for this chip"),
    (r"\b1002\b|available PD", _REPORTED, "a context is over 4 GB. Use more shards"),
    (
        r"\b14001\b|0x80000600|load skel",
        _REPORTED,
        "no matching skel is on ADSP_LIBRARY_PATH, which is joined with `;`. Pass --sdk",
    ),
    (r"\b1008\b", _GUESSED, "ADSP_LIBRARY_PATH does not reach the skel. Pass --sdk"),
    (r"\b(1007|4000)\b", _GUESSED, "memory ran out. Close other apps, or use a smaller model or context"),
    (r"cannot open shared object|library .* not found", _MEASURED, "a library is missing. Pass --sdk"),
)
_ERROR = re.compile(r"error|fail|cannot|not found|\[E:", re.IGNORECASE)
_FOLLOW_ON = re.compile(r"create the dialog|\b14003\b|fallback to CPU EP", re.IGNORECASE)
_LOGCAT_PREFIX = re.compile(r"^\d\d-\d\d [\d:.]+ +\d+ +\d+ ")  # its process ids look like error codes


def explain_failure(output: str) -> str:
    lines = [_LOGCAT_PREFIX.sub("", line).strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines()]
    errors = [line for line in lines if _ERROR.search(line) and not _FOLLOW_ON.search(line)]
    for line in errors:
        for pattern, certainty, meaning in _KNOWN:
            if re.search(pattern, re.sub(r"[\d.]+ ?ms|\.cc:\d+", "", line)):
                return f"{line[-300:]} This is {certainty}: {meaning}."
    first = next(iter(errors or filter(None, lines)), "It printed nothing.")
    return f"{first[-300:]} The cause is not known: `device check` may find it."


def recent_logcat(adb: Adb) -> str:
    with suppress(QnnRunnerError):
        status, output = adb.script("logcat -d -t 300 '*:W'")
        return "\n".join(line for line in output.splitlines() if not status and re.search(r"(?i)qnn|rpc|dsp", line))
    return ""
