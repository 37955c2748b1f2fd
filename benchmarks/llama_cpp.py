"""python -m benchmarks.llama_cpp MODEL F16.gguf [PROMPT]

The real llama.cpp on a real model, in three types of weights and two of cache: healthy, and with four faults. The GGUF
is what llama.cpp's own converter has made of the model. It needs `make .llama/.ready`.
"""

import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import gguf
import numpy as np

from context_bins import open_bundle
from context_bins.bundles.llama_cpp import head_size
from context_bins.runtimes.gguf_file import in_halves, read_gguf
from parity import check_llama_cpp
from tests.support.llama_cpp import BUILD

CACHES = {"f16": [], "q8_0": ["-ctk", "q8_0", "-ctv", "q8_0"]}
DAMAGED, ROWS = "blk.17.ffn_down.weight", slice(100, 132)


def edited(path, out, change):
    """`change` gets each tensor's name and its stored rows, to change in place."""
    for tensor in gguf.GGUFReader(shutil.copy(path, out), "r+").tensors:
        change(tensor.name, tensor.data)
    return out


def in_the_other_pairing(path, out):
    size = head_size(read_gguf(path))

    def change(name, rows):
        if ".attn_q." in name or ".attn_k." in name:
            rows[:] = in_halves(rows, 0, size)

    return edited(path, out, change)


def with_damaged_rows(path, out):
    def change(name, rows):
        if name == DAMAGED:
            rows[ROWS] = np.roll(rows[ROWS], 1, axis=0)

    return edited(path, out, change)


def without_a_template(path, out):
    out.write_bytes(path.read_bytes().replace(b"tokenizer.chat_template", b"tokenizer.lost_template", 1))
    return out


def cases(path, scratch):
    """The name, the file, the flags, and the cause that should be named."""
    yield "healthy", path, [], None
    yield "wrong base", path, ["--rope-freq-base", "10000"], "rope-theta"
    yield "other pairing", in_the_other_pairing(path, scratch), [], "rope-pairing"
    yield "no template", without_a_template(path, scratch), [], "template-missing"
    yield "damaged rows", with_damaged_rows(path, scratch), [], "weights-differ"


def main(model, converted, prompt="What is gravity?"):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, cache in product(("F16", "Q8_0", "Q4_0"), CACHES):
            path = folder / f"{kind}.gguf"
            if not path.exists():
                subprocess.run([BUILD / "bin/llama-quantize", converted, path, kind], check=True, capture_output=True)
            for case, file, flags, cause in cases(path, folder / "faulty.gguf"):
                bundle = open_bundle(file, model=model)
                report = check_llama_cpp(bundle, BUILD, prompt, 8, flags=["-t", "1", *CACHES[cache], *flags])
                faults = [each for each in report.findings if each.origin != "quantization"]
                named = [each.cause for each in faults if each.confirmed]
                is_right = named == [cause] == [each.cause for each in faults] if cause else not faults
                print(kind, cache, case, report.verdict, "right" if is_right else "WRONG", sep="\t", flush=True)
                for finding in [] if is_right else faults:
                    print("   ", finding.cause_in_words, finding.place, finding.message, *finding.evidence)


main(*sys.argv[1:])
