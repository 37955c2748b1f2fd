"""`--reference-device`. PyTorch's lazy device stands in for a GPU: it too refuses to mix its tensors with the CPU's."""

import pytest
import torch
from torch._lazy import ts_backend

from parity import Auditor, check_run
from qnn_runner import OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import some_ids, true_greedy


@pytest.fixture(scope="module", params=["lazy", "cuda"])
def device(request):
    if request.param == "lazy":
        ts_backend.init()
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return request.param


def test_a_fault_is_named_on_another_device(exported, tmp_path, device):
    bundle = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.0.mlp.up_proj.weight", noise(0.05)))
    [found] = check_run(
        open_bundle(bundle, verify=False), OrtBackend(), some_ids(5), 1, reference_device=device
    ).findings
    assert (found.layer, found.cause, found.confirmed) == (0, "weights-differ", True)


def test_audit_on_another_device(checkpoint, device):
    output = true_greedy(checkpoint(), some_ids(5), 4)
    there, here = (Auditor(checkpoint(), reference_device=each).audit(some_ids(5), output) for each in (device, "cpu"))
    assert there.leads == pytest.approx(here.leads, abs=0.11)


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta"])
def test_a_missing_device_is_refused(cli, exported, name):
    assert cli("parity", exported(), "--ids", "1", "--reference-device", name).refused(name, "--reference-device")
