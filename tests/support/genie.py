"""Qualcomm's Genie, from the onnxruntime-qnn wheel, as an independent judge. It runs in a process of its own."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path


def genie_text(bundle, prompt, count):
    import onnxruntime_qnn

    # Without MALLOC_PERTURB_, Genie's cache starts as whatever was in memory.
    env = os.environ | {"MALLOC_PERTURB_": "255", "LD_LIBRARY_PATH": onnxruntime_qnn.LIB_DIR_FULL_PATH}
    command = [sys.executable, "-P", __file__, prompt, str(count)]
    result = subprocess.run(command, cwd=bundle, env=env, capture_output=True, text=True, errors="replace", timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return json.loads(result.stdout.rpartition("ANSWER ")[2].splitlines()[0])


def main(prompt, count):
    genie, pieces = ctypes.CDLL("libGenie.so"), []
    settings = json.loads(Path("genie_config.json").read_text())
    settings["dialog"]["max-num-tokens"] = count
    config, dialog = ctypes.c_void_p(), ctypes.c_void_p()
    collect = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)(
        lambda text, *_: pieces.append(text or b"")
    )
    assert genie.GenieDialogConfig_createFromJson(json.dumps(settings).encode(), ctypes.byref(config)) >= 0
    assert genie.GenieDialog_create(config, ctypes.byref(dialog)) >= 0
    assert genie.GenieDialog_query(dialog, prompt.encode(), 0, collect, None) >= 0
    genie.GenieDialog_free(dialog)
    print("\nANSWER", json.dumps(b"".join(pieces).decode()))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
