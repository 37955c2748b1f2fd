"""`--reference-device`. PyTorch's lazy device stands in for a GPU: it too refuses to mix its tensors with the CPU's."""

import pytest
import torch
from torch._lazy import ts_backend

from parity import Auditor, check_run, evaluate
from qnn_runner import OrtBackend, open_bundle
from tests.support import recipes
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


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float", "w8a16"])
@pytest.mark.parametrize("changes", [(), ("r1", "r2", "r3")], ids=["plain", "rotated"])
def test_a_healthy_bundle_matches_on_another_device(checkpoint, tmp_path, device, changes, precision):
    model = recipes.Model(checkpoint())
    for name in changes:
        recipes.CHANGES[name](model)
    folder = recipes.export_changed(model, tmp_path / "x", precision, shards=2, chunk=16, context=48)
    bundle = open_bundle(folder, model=checkpoint())
    report = check_run(bundle, OrtBackend(), some_ids(26), 2, reference_device=device)
    assert (report.verdict, list(report.findings)) == ("match", [])


@pytest.mark.slow
@pytest.mark.parametrize("memory", [2**30, 2**10], ids=["whole", "a layer at a time"])
def test_eval_on_another_device(exported, monkeypatch, device, memory):
    bundle, text = open_bundle(exported()), "The quick brown fox jumps over 12 lazy dogs."
    here = evaluate(bundle, OrtBackend(), text)
    monkeypatch.setattr("parity.reference.model.memory_on", lambda device: memory)
    there = evaluate(bundle, OrtBackend(), text, reference_device=device)
    assert there.reference_perplexity == pytest.approx(here.reference_perplexity, rel=1e-4)
    assert there.top1 == 1


def test_audit_on_another_device(checkpoint, device):
    output = true_greedy(checkpoint(), some_ids(5), 4)
    there, here = (Auditor(checkpoint(), reference_device=each).audit(some_ids(5), output) for each in (device, "cpu"))
    assert there.leads == pytest.approx(here.leads, abs=0.11)


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "meta"])
def test_a_missing_device_is_refused(cli, exported, name):
    assert cli("parity", exported(), "--ids", "1", "--reference-device", name).refused(name, "--reference-device")
