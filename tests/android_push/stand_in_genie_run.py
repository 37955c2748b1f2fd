#!/usr/bin/python3
"""A stand-in for the SDK's genie-t2t-run, with its documented flags. It drives the real library in /stand-in."""

import argparse
import ctypes
import os
import sys
from pathlib import Path

if "MALLOC_PERTURB_" not in os.environ:  # without it, the emulator's cache starts as whatever was in memory
    os.execve(sys.argv[0], sys.argv, {"MALLOC_PERTURB_": "255", "LD_LIBRARY_PATH": "/stand-in"})

parser = argparse.ArgumentParser()
for flag in ("-c", "--prompt_file", "--save"):
    parser.add_argument(flag, required=True, type=Path)
flags = parser.parse_args()

genie, config, dialog = ctypes.CDLL("libGenie.so"), ctypes.c_void_p(), ctypes.c_void_p()
show = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_void_p)(lambda text, *_: print(text))
if genie.GenieDialogConfig_createFromJson(flags.c.read_bytes(), ctypes.byref(config)) < 0:
    sys.exit("Failed to create the dialog config.")
if genie.GenieDialog_create(config, ctypes.byref(dialog)) < 0:
    sys.exit("Failed to create the dialog.")
if genie.GenieDialog_query(dialog, flags.prompt_file.read_bytes(), 0, show, None) < 0:
    sys.exit("Failed to query.")
if genie.GenieDialog_save(dialog, bytes(flags.save)) < 0:
    sys.exit("Failed to save.")
genie.GenieDialog_free(dialog)
