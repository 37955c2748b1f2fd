"""Qualcomm's Genie, from the onnxruntime-qnn wheel, as an independent judge. It runs in a process of its own."""

import ctypes
import json
import os
import subprocess
import sys


def genie_text(bundle, prompt, count):
    return ask_genie(bundle, [prompt], count)


def ask_genie(bundle, prompts, count, state=None, change=lambda dialog: None, libraries=None):
    """Its answers to those turns, under the bundle's config with that change.

    `state` is a folder to save into, and `libraries` that of another release.
    """
    import onnxruntime_qnn

    settings = json.loads((bundle / "genie_config.json").read_text())
    settings["dialog"]["max-num-tokens"] = count
    change(settings["dialog"])
    if state:
        state.mkdir(parents=True)
    # Without MALLOC_PERTURB_, Genie's cache starts as whatever was in memory.
    env = os.environ | {
        "MALLOC_PERTURB_": "255",
        "LD_LIBRARY_PATH": str(libraries or onnxruntime_qnn.LIB_DIR_FULL_PATH),
    }
    command = [sys.executable, "-P", __file__, json.dumps(settings), str(state or ""), *prompts]
    result = subprocess.run(command, cwd=bundle, env=env, capture_output=True, text=True, errors="replace", timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return json.loads(result.stdout.rpartition("ANSWER ")[2].splitlines()[0])


def rope_of(dialog):
    return dialog["engine"]["model"]["positional-encoding"]


def other_theta(dialog):
    rope_of(dialog)["rope-theta"] = 10000


def other_scaling(dialog):
    """Dropped, or added where there is none."""
    if not rope_of(dialog).pop("rope-scaling", None):
        rope_of(dialog)["rope-scaling"] = {"rope-type": "linear", "factor": 4.0}


def added_bos(dialog):
    dialog["context"]["bos-token"] = 1


def with_a_forecast(dialog, rows=3):
    """As AI Hub's Llama 3.2 3B SSD has it, with fewer branches."""
    forecast = {"forecast-token-count": 2, "forecast-prefix": rows, "forecast-prefix-name": "forecast-prefix"}
    search = {"branches": [1, 1], "n-streams": 1, "p-threshold": 0.0}
    dialog |= {"type": "ssd-q1", "ssd-q1": {"version": 1, "ssd-version": 1} | forecast | search}


def without_shard_2(dialog):
    files = dialog["engine"]["model"]["binary"]
    files["ctx-bins"] = [name for name in files["ctx-bins"] if "_2_of" not in name]


CONFIG_FAULTS = {
    "rope-theta": other_theta,
    "rope-scaling": other_scaling,
    "tokenizer-mismatch": added_bos,
    "shard-order": without_shard_2,
}


def main(settings, state, *prompts):
    genie, pieces = ctypes.CDLL("libGenie.so"), []
    config, dialog = ctypes.c_void_p(), ctypes.c_void_p()
    collect = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)(
        lambda text, *_: pieces.append(text or b"")
    )
    assert genie.GenieDialogConfig_createFromJson(settings.encode(), ctypes.byref(config)) >= 0
    assert genie.GenieDialog_create(config, ctypes.byref(dialog)) >= 0
    for prompt in prompts:
        assert genie.GenieDialog_query(dialog, prompt.encode(), 0, collect, None) >= 0
    assert not state or genie.GenieDialog_save(dialog, state.encode()) >= 0
    genie.GenieDialog_free(dialog)
    print("\nANSWER", json.dumps(b"".join(pieces).decode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
