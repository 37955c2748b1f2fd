import shutil

import pytest

from parity import check_run
from parity.reference import forward
from parity.reference import result_cache as remembered
from qnn_runner import OrtBackend, open_bundle
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.models import SIZES, some_ids, with_massive_activation


@pytest.fixture
def check(monkeypatch, tmp_path):
    """Gives the report, and how many layers PyTorch ran for it. Those of the self-check's narrow copy do not count."""
    calls, call_layer = [], forward.call_layer
    monkeypatch.setenv("QNN_RUNNER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(remembered, "MIN_WEIGHTS", 0)

    def counted(layer, hidden, *rest):
        calls.append(hidden.shape[-1])
        return call_layer(layer, hidden, *rest)

    monkeypatch.setattr(forward, "call_layer", counted)

    def run(folder, seed=0, **options):
        calls.clear()
        report = check_run(open_bundle(folder, verify=False, **options), OrtBackend(1), some_ids(11, seed), 4)
        return report.to_json(), calls.count(SIZES["hidden_size"])

    return run


def test_a_rerun_needs_no_layer(check, exported):
    report, layers = check(exported())
    assert layers > 0
    assert check(exported()) == (report, 0)


def test_nothing_stale_is_used(check, exported, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    layers = check(exported(), model=model)[1]
    assert check(exported(), seed=1, model=model)[1] == layers
    edited = edited_copy(exported(), tmp_path / "b", change_weight("model.layers.3.mlp.up_proj.weight", noise(0.05)))
    assert [found["layer"] for found in check(edited, model=model)[0]["findings"]] == [3]
    with_massive_activation(model, 1, 2)
    assert [found["layer"] for found in check(exported(), model=model)[0]["findings"]] == [1]


def with_one_array_listed(data):
    """The first entry of the zip's directory gets a comment so long that it swallows the others."""
    comment_length = int.from_bytes(data[-6:-2], "little") + 32
    return data[:comment_length] + b"\xff\xff" + data[comment_length + 2 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-99],
        lambda data: data[:999] + b"\x7f" * 8 + data[1007:],
        with_one_array_listed,
    ],
    ids=["empty", "cut", "altered", "directory"],
)
def test_a_damaged_entry_is_made_again(check, exported, tmp_path, damage):
    first = check(exported())
    for path in (tmp_path / "cache" / "reference").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert check(exported()) == first
