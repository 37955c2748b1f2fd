"""Explaining why QNN failed on a phone, from its whole log."""

import re
from contextlib import suppress

from android_push.adb import Adb
from context_bins.findings import QnnRunnerError

_MEASURED, _REPORTED, _GUESSED = (
    "measured on the emulator",
    "reported by several users",
    "only a guess from few reports",
)
_NO_SKEL = "the skel for this chip did not load. It must be on ADSP_LIBRARY_PATH, which is joined with `;`. Pass --sdk"
# Words come first: one number, such as 1002 or 4000, has several meanings.
_BY_WORDS = (
    (r"(?i)load skel|create transport|transport layer setup", _REPORTED, _NO_SKEL),
    (r"cannot open shared object|library .* not found", _MEASURED, "a library is missing. Pass --sdk"),
    (r"get context binary info", _MEASURED, "the file is not a whole context binary. Copy it again"),
    (r"available PD", _REPORTED, "a context is over 4 GB. Use more shards"),
)
_BY_NUMBER = (
    (r"\b30010\b", _MEASURED, "the file is not a whole context binary. Copy it again"),
    (
        r"\b5000\b",
        _MEASURED,
        "the runtime is older than the compiler; the wrong target is reported to do this too. Run `device check`",
    ),
    (r"\b5005\b", _REPORTED, "it was built for another chip or too much VTCM, or is damaged. Compile it for this chip"),
    (r"\b14001\b|0x80000600", _REPORTED, _NO_SKEL),
    (r"\b1002\b", _GUESSED, "a context is over 4 GB. Use more shards"),
    (r"\b1008\b", _GUESSED, "ADSP_LIBRARY_PATH does not reach the skel. Pass --sdk"),
    (r"\b(1007|4000)\b", _GUESSED, "memory ran out. Close other apps, or use a smaller model or context"),
)
_ERROR = re.compile(r"error|fail|cannot|not found|\[E:", re.IGNORECASE)
_FOLLOW_ON = re.compile(r"create the dialog|\b14003\b|fallback to CPU EP", re.IGNORECASE)
_LOGCAT_PREFIX = re.compile(r"^\d\d-\d\d [\d:.]+ +\d+ +\d+ ")  # its process ids look like error codes


def explain_failure(output: str) -> str:
    lines = [_LOGCAT_PREFIX.sub("", line).strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", output).splitlines()]
    errors = [line for line in lines if _ERROR.search(line) and not _FOLLOW_ON.search(line)]
    for pattern, certainty, meaning in (*_BY_WORDS, *_BY_NUMBER):
        for line in errors:
            if re.search(pattern, re.sub(r"[\d.]+ ?ms|\.cc:\d+", "", line)):
                return f"{line[-300:]} This is {certainty}: {meaning}."
    first = next(iter(errors or filter(None, lines)), "It printed nothing.")
    return f"{first[-300:]} The cause is not known: `device check` may find it."


def recent_logcat(adb: Adb) -> str:
    with suppress(QnnRunnerError):
        status, output = adb.script("logcat -d -t 300 '*:W'")
        return "\n".join(line for line in output.splitlines() if not status and re.search(r"(?i)qnn|rpc|dsp", line))
    return ""
