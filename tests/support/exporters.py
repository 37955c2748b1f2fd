"""Other people's exporters, each run for real in a process of its own, and damage to what they write."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.graph_faults import edited_copy, set_value, value_of
from tests.support.models import altered_checkpoint

ROOT = Path(__file__).parents[2]


def run_python(*arguments, packages=None, python=sys.executable, **environment):
    """`packages` names a folder that `make interop-exporters` has filled."""
    environment |= {"PYTHONPATH": str(ROOT / ".exporters" / packages) if packages else "", "HF_HUB_OFFLINE": "1"}
    command = [python, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-3000:]


def by_genai(checkpoint, out, precision, *options):
    """Its fp16 is meant for a GPU, and ONNX Runtime runs that on the CPU too."""
    places = ["-i", checkpoint, "-o", out, "-c", out.with_name("scratch")]
    target = ["-p", precision, "-e", "cuda" if precision == "fp16" else "cpu"]
    extra = ["--extra_options", *options] if options else []
    run_python("-m", "onnxruntime_genai.models.builder", *target, *places, *extra)
    return out


def for_transformers_4(checkpoint, out, **settings):
    altered_checkpoint(checkpoint, out, **settings)
    edit_json(out / "tokenizer_config.json", lambda keys: keys | {"tokenizer_class": "PreTrainedTokenizerFast"})
    return out


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def by_optimum(checkpoint, out):
    task = ["--task", "text-generation-with-past"]
    run_python("-m", "optimum.exporters.onnx", "--model", checkpoint, *task, out, packages="optimum")
    return out


def by_olive(whole, out, chunk, calibration=None):
    """`whole` is a folder of genai's, and `calibration` has lists of ids."""
    out.mkdir()
    if calibration:
        (out / "ids.json").write_text(json.dumps(calibration))
    script, ids = ROOT / "tests/interop/export_with_olive.py", [out / "ids.json"] if calibration else []
    run_python(script, whole / "model.onnx", out, chunk, *ids, packages="olive")
    return out


def with_shuffled_matrix(folder, out, *words):
    """The rows of the matrix, packed or not, whose name has those words."""

    def shuffle(model):
        matrices = [t for t in model.graph.initializer if len(t.dims) > 1 and "scales" not in t.name]
        named = [tensor for tensor in matrices if all(word in tensor.name for word in words)]
        for tensor in named:
            set_value(tensor, np.random.default_rng(0).permutation(value_of(tensor)))
        return bool(named)

    return edited_copy(folder, out, shuffle)
