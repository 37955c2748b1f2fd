"""Other people's exporters, each run for real in a process of its own, and damage to what they write."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.support.graph_faults import edited_copy, set_value, value_of

ROOT = Path(__file__).parents[2]


def run_python(*arguments, packages=None, python=sys.executable, **environment):
    """`packages` names a folder that `make interop-exporters` has filled."""
    environment |= {"PYTHONPATH": str(ROOT / ".exporters" / packages) if packages else "", "HF_HUB_OFFLINE": "1"}
    command = [python, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-1500:] + result.stderr[-3000:]


def by_genai(checkpoint, out, precision):
    places = ["-i", checkpoint, "-o", out, "-c", out.with_name("scratch")]
    run_python("-m", "onnxruntime_genai.models.builder", "-p", precision, "-e", "cpu", *places)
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
