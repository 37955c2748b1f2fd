"""The child process in which Genie runs. It answers with a dot for each token, and then a length and its problem."""

import ctypes
import json
import os
import sys
from typing import Any, BinaryIO

from context_bins.system.child import private_stdout

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)
_WHOLE_PROMPT = 0


def _problem(request: dict[str, str], replies: BinaryIO) -> str:
    def show_progress(*_: Any) -> None:
        replies.write(b".")
        replies.flush()

    genie, config, dialog = ctypes.CDLL(request["library"]), ctypes.c_void_p(), ctypes.c_void_p()
    os.chdir(request["folder"])
    if genie.GenieDialogConfig_createFromJson(request["config"].encode(), ctypes.byref(config)) < 0:
        return "refuses the config"
    if genie.GenieDialog_create(config, ctypes.byref(dialog)) < 0:
        return "cannot load the bundle"
    if genie.GenieDialog_query(dialog, request["text"].encode(), _WHOLE_PROMPT, _Callback(show_progress), None) < 0:
        return "failed on the prompt"
    return "cannot save its state" if genie.GenieDialog_save(dialog, os.fsencode(request["state"])) < 0 else ""


def main() -> None:
    replies = private_stdout()
    problem = _problem(json.loads(sys.stdin.buffer.readline()), replies).encode()
    replies.write(bytes([len(problem)]) + problem)
    replies.flush()


if __name__ == "__main__":
    main()
