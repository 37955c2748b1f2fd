import io
import json
import sys

import onnx
import pytest
import qai_hub

from context_bins import compile_bundle
from context_bins.system.cache import entry_path
from qnn_runner import HubBackend, open_bundle
from tests.support import recipes
from tests.support.backend_contract import BackendContract
from tests.support.foreign import bare_binaries
from tests.support.graph_faults import change_weight, edited_copy, noise
from tests.support.hub import TOKEN, Service, graph_in
from tests.support.models import some_ids
from tests.support.phone import stand_in_sdk

PARITY = ["--ids", some_ids(11), "-n", 3, "--backend", "hub", "--device", "Galaxy S24", "--json"]


@pytest.fixture(scope="module")
def compiled(htp, layout, checkpoint, tmp_path_factory):
    return compile_bundle(open_bundle(layout("current-quantized"), model=checkpoint()), tmp_path_factory.mktemp("bins"))


@pytest.fixture
def service(compiled, tmp_path_factory, monkeypatch):
    service = Service(tmp_path_factory.mktemp("hub"), open_bundle(compiled).graphs)
    monkeypatch.setattr(qai_hub, "Client", lambda: service)
    yield service
    service.emulator.close()


class TestHub(BackendContract):
    @pytest.fixture
    def backend(self, service):
        return HubBackend("Galaxy S24", lambda _: True)

    @pytest.fixture
    def bundle(self, exported):
        return open_bundle(exported(shards=1))


def test_one_job_a_graph_side_by_side_and_nothing_twice(cli, service, compiled):
    assert cli("parity", compiled, *PARITY, "--yes").json["verdict"] == "match"
    assert (
        service.events
        == ["upload model"] * 4 + ["upload dataset"] * 4 + ["submit inference"] * 4 + ["wait inference"] * 4
    )
    service.events.clear()
    assert cli("parity", compiled, *PARITY).json["verdict"] == "match"
    assert service.events == ["wait inference"] * 4
    assert not any(TOKEN in path.read_text() for path in entry_path("hub", "0").parent.iterdir())


def test_it_asks_before_uploading(cli, service, compiled, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
    result = cli("parity", compiled, *PARITY)
    assert result.refused("--yes") and "TokenGenerator_2_of_2.bin" in result.err
    assert service.events == []


def test_a_column_for_each_chip(cli, service, compiled, checkpoint, tmp_path):
    def spoil_one_chip(outputs, graph, device):
        if (device, graph.shard) == ("Galaxy S25", 2):
            outputs["past_value_3_out"] = [array[..., ::-1] for array in outputs["past_value_3_out"]]
        return outputs

    service.on_output = spoil_one_chip
    bare = bare_binaries(compiled, tmp_path / "bare")
    report = cli(
        "parity", bare, "--model", checkpoint(), "--precision", "float", *PARITY, "--device", "Galaxy S25", "--yes"
    ).json
    assert [(each["name"], each["verdict"]) for each in report["devices"]] == [
        ("Galaxy S24", "match"),
        ("Galaxy S25", "diverged"),
    ]
    assert [(each["device"], each["shard"], each["tensor"]) for each in report["findings"]] == [
        ("Galaxy S25", 2, "past_value_3_out")
    ]
    assert "<th>Galaxy S24</th><th>Galaxy S25</th>" in (tmp_path / "parity-report/report.html").read_text()


def test_rotated_binaries_without_source_match(cli, htp, checkpoint, tmp_path, monkeypatch):
    model = recipes.Model(checkpoint())
    recipes.r1(model)
    recipes.r2(model)
    rotated = recipes.export_changed(model, tmp_path / "x", shards=2, chunk=16, context=32)
    binaries = compile_bundle(open_bundle(rotated), tmp_path / "bins")
    (tmp_path / "hub").mkdir()
    service = Service(tmp_path / "hub", open_bundle(binaries).graphs)
    monkeypatch.setattr(qai_hub, "Client", lambda: service)
    with service.emulator:
        result = cli("parity", bare_binaries(binaries, tmp_path / "bare"), "--model", checkpoint(), *PARITY, "--yes")
    assert (result.json["verdict"], result.json["findings"]) == ("match", [])
    assert service.events.count("submit inference") <= 8


def test_compile_via_hub_and_a_planted_fault(cli, service, exported, tmp_path):
    faulty = edited_copy(
        exported(shards=1), tmp_path / "b", change_weight("model.layers.2.mlp.up_proj.weight", noise(0.3))
    )
    assert (
        cli("compile", faulty, "--no-verify", "-o", "bins", "--via", "hub", "--device", "Galaxy S25", "--yes").status
        == 0
    )
    assert {graph["binary"]["soc"] for graph in cli("inspect", "bins", "--json").json["graphs"]} == {"sm8750"}
    assert (tmp_path / "bins/genie_config.json").exists()  # although the service calls that chip sm8750-ac
    assert cli("run", "bins", "--ids", "1", "-n", 2).status == 0
    [found] = cli("parity", "bins", *PARITY, "--yes").json["findings"]
    assert (found["cause"], found["layer"]) == ("weights-differ", 2)
    assert service.events.count("upload model") == 2  # the sources only


def test_renamed_and_dequantized_outputs(cli, service, compiled):
    service.on_output = lambda outputs, graph, _: {
        f"output_{i}": [*map(s.decode, outputs[s.name])] for i, s in enumerate(graph.outputs)
    }
    assert cli("parity", compiled, *PARITY, "--yes").json["verdict"] == "match"
    service.on_output = lambda outputs, *_: {f"x{index}": arrays for index, arrays in enumerate(outputs.values())}
    assert cli("parity", compiled, *PARITY).refused("https://hub.invalid/jobs/", "x0")


def interrupt(_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("hook", "trouble", "words", "resubmitted"),
    [
        ("on_wait", lambda job: f"out of memory, token {TOKEN}", "failed: out of memory, token [token]", 1),
        ("on_output", lambda *_: None, "no output", 1),
        ("on_wait", interrupt, "again to resume", 0),
    ],
)
def test_trouble_names_the_job_and_the_next_run_resumes(cli, service, compiled, hook, trouble, words, resubmitted):
    usual = getattr(service, hook)
    setattr(service, hook, trouble)
    assert cli("parity", compiled, *PARITY, "--yes").refused("https://hub.invalid/jobs/", words)
    setattr(service, hook, usual)
    service.events.clear()
    assert cli("parity", compiled, *PARITY).status == 0
    assert [event for event in service.events if "wait" not in event] == ["submit inference"] * resubmitted


def test_an_unknown_device_and_run(cli, service, compiled):
    assert cli("parity", compiled, "--backend", "hub", "--device", "Nokia").refused("Nokia", "list-devices")
    assert cli("parity", compiled, "--backend", "hub").refused("--device")
    assert cli("run", compiled, "--ids", "1", "--backend", "hub").refused("minutes", "parity")


def test_no_token_and_no_extra(cli, exported, tmp_path, monkeypatch):
    """With the real client, which asks nothing of the network until it has a token."""
    monkeypatch.setenv("QAIHUB_CLIENT_INI", str(tmp_path / "absent.ini"))
    assert cli("parity", exported(), *PARITY).refused("qai-hub configure")
    monkeypatch.setitem(sys.modules, "qai_hub", None)
    assert cli("parity", exported(), *PARITY).refused("extra `hub`")


def compile_there(cli, bundle, *flags, device="Galaxy S24"):
    result = cli("compile", bundle, "--no-verify", "-o", "bins", "--via", "hub", "--device", device, "--yes", *flags)
    assert result.status == 0, result.err


def test_a_chip_that_is_known_by_its_attributes_alone(cli, service, exported, tmp_path):
    compile_there(cli, exported(shards=1), device="Next year's")
    [device] = json.loads((tmp_path / "bins/htp_backend_ext_config.json").read_text())["devices"]
    assert (device["soc_model"], device["dsp_arch"]) == (57, "v75")


def test_int64_ids_and_the_users_options(cli, service, exported, tmp_path):
    def widen(model):
        model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
        return True

    wide = edited_copy(exported(shards=1), tmp_path / "wide", widen)
    options = ["--hub-option", "--max_profiler_iterations 1", "--hub-option", "link:--only_here"]
    assert cli("parity", wide, "--no-verify", *PARITY, "--yes", *options).json["verdict"] == "match"
    assert all("--max_profiler_iterations 1" in options for _, options in service.options)
    assert {kind for kind, options in service.options if "--only_here" in options} == {"link"}


def test_the_sdks_release_is_asked_for_and_recorded(cli, service, exported, tmp_path):
    compile_there(cli, exported(shards=1), "--sdk", stand_in_sdk(tmp_path / "sdk", "2.48.1"))
    assert {graph.binary.compiler for graph in open_bundle("bins").graphs} == {"2.48"}
    assert cli("parity", "bins", *PARITY, "--yes").json["verdict"] == "match"
    assert all("--qairt_version 2.48" in options for _, options in service.options)


def test_a_job_stays_under_the_cap(cli, service, compiled, monkeypatch):
    service.max_bytes = 15_000
    assert cli("parity", compiled, *PARITY, "-n", 6, "--yes").refused("inference")
    monkeypatch.setattr("qnn_runner.backends.hub.MAX_JOB_BYTES", service.max_bytes)
    assert cli("parity", compiled, *PARITY, "-n", 6, "--yes").json["verdict"] == "match"


def test_a_link_job_that_describes_nothing(cli, service, exported):
    service.describes_links = False
    compile_there(cli, exported(shards=1))
    assert [(graph.width, graph.exit.name) for graph in open_bundle("bins").graphs] == [(8, "logits"), (1, "logits")]


def test_an_expired_dataset_is_sent_again(cli, service, compiled):
    assert cli("parity", compiled, *PARITY, "--yes").status == 0
    for dataset in (thing for thing in service.things.values() if hasattr(thing, "dataset_id")):
        dataset.is_expired = lambda: True
    assert cli("parity", compiled, *PARITY, "--device", "Galaxy S25", "--yes").status == 0
    assert service.events.count("upload dataset") == 8


@pytest.mark.slow
def test_a_download_as_it_comes(cli, download, tmp_path, monkeypatch):
    service = Service(tmp_path, download.linked.graphs, download.twins)
    monkeypatch.setattr(qai_hub, "Client", lambda: service)
    flags = [
        "--model",
        download.checkpoint,
        *PARITY,
        "--ids",
        some_ids(19),
        "--yes",
        "--hub-option",
        "--qairt_version 2.51",
    ]
    with service.emulator:
        assert cli("parity", download.folder, *flags).json["verdict"] == "match"
    assert len({graph_in(options) for _, options in service.options}) == 8
