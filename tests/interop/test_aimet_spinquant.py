"""A bundle that aimet-onnx has rotated and quantized. `make interop-aimet` installs it and runs this."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from parity import check_run
from qnn_runner import OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy
from tests.support.models import some_ids

pytestmark = pytest.mark.aimet


@pytest.fixture(scope="module")
def by_aimet(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("aimet") / "bundle"
    subprocess.run([sys.executable, "-m", "tests.interop.spinquant_with_aimet", checkpoint(), out], check=True)
    return out


def check(folder, model, **options):
    with OrtBackend() as backend:
        return check_run(open_bundle(folder, model=model, **options), backend, some_ids(20), 4, max_kl=0.5)


def test_healthy(by_aimet, checkpoint):
    report = check(by_aimet, checkpoint())
    [note] = [note for note in report.notes if "basis" in note.message]
    assert (report.verdict, report.precision) == ("match", "w4a16")
    assert note.values == dict.fromkeys(["hidden state", "values"], "a Hadamard rotation")


def test_a_host_fault(by_aimet, checkpoint):
    [found] = check(by_aimet, checkpoint(), rope_theta=10000).findings
    assert (found.origin, found.cause, found.confirmed) == ("host", "rope-theta", True)


def test_a_weight_fault(by_aimet, checkpoint, tmp_path):
    nodes = onnx.load(next(by_aimet.glob("*.onnx")), load_external_data=False).graph.node
    [weight] = [node.input[1] for node in nodes if node.name == "/model/layers.2/self_attn/o_proj/MatMul"]
    [found] = check(edited_copy(by_aimet, tmp_path / "b", change_weight(weight, np.transpose)), checkpoint()).findings
    assert (found.origin, found.module) == ("graph", "model.layers.2.self_attn.o_proj")
