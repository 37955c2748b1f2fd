"""Without source, PyTorch makes a hosted device's inputs. Those do not suit shards that work in another basis."""

import pytest

from parity import check_hosted
from qnn_runner import OrtBackend, open_bundle
from tests.support import recipes
from tests.support.models import some_ids


class Device(OrtBackend):
    """Runs the graphs whose source the check is not shown."""

    def __init__(self, bundle):
        super().__init__(1)
        self._sources = {graph.label: graph for graph in bundle.graphs}

    def _session(self, graph):
        return super()._session(self._sources[graph.label])


@pytest.fixture
def hosted(checkpoint, tmp_path):
    def check(changes, fault=None, precision="float", has_source=False, **options):
        model = recipes.Model(checkpoint())
        for name in changes:
            recipes.CHANGES[name](model)
        if fault:
            recipes.damage(model, *fault)
        folder = recipes.export_changed(model, tmp_path / "x", precision, shards=2, chunk=16, context=48)
        bundle = open_bundle(folder, model=checkpoint())
        shown = bundle if has_source else recipes.without_source(bundle)
        return check_hosted(shown, [Device(bundle)], some_ids(26), 4, **options)

    return check


@pytest.mark.parametrize("changes", [["r1", "r2", "r3"], ["r2"], ["random_r1"], ["scalars"]], ids=" ".join)
def test_another_basis_is_no_fault(hosted, changes):
    report = hosted(changes)
    assert (report.verdict, report.findings) == ("match", [])
    assert any("basis" in note.message for note in report.notes)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"precision": "w8a16"}, {"has_source": True}, {"shard": 2}], ids=str)
def test_nor_quantized_or_with_source_or_in_one_shard(hosted, options):
    assert hosted(["r1", "r2"], **options).findings == []


@pytest.mark.slow
def test_a_damaged_matrix_is_placed_in_a_rotated_bundle(hosted):
    report = hosted(["r1", "r2"], (2, "mlp.gate_proj", "permuted"))
    assert [found.layers for found in report.findings] == [(2, 3)]
