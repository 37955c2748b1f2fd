import json
import shutil
import signal

import psutil
import pytest

from context_bins import compile_bundle
from context_bins.compiling import qnn
from context_bins.system.cache import entry_path
from qnn_runner import HtpBackend, OrtBackend, QnnRunnerError, QuickOrtBackend, Scheduler, open_bundle
from tests.support.backend_contract import BackendContract
from tests.support.graph_faults import edited_copy


@pytest.fixture(scope="module")
def compiled(htp, exported, tmp_path_factory):
    return compile_bundle(open_bundle(exported()), tmp_path_factory.mktemp("compiled"), soc="SM8750")


class TestOrt(BackendContract):
    @pytest.fixture
    def backend(self):
        with OrtBackend() as backend:
            yield backend

    @pytest.fixture
    def bundle(self, exported):
        return open_bundle(exported())


class TestQuickOrt(TestOrt):
    @pytest.fixture
    def backend(self):
        with QuickOrtBackend() as backend:
            yield backend


class TestHtp(BackendContract):
    @pytest.fixture
    def backend(self, htp):
        with HtpBackend() as backend:
            yield backend

    @pytest.fixture
    def bundle(self, compiled):
        return open_bundle(compiled)


def test_a_compiled_bundle_remembers_its_chip_and_source(cli, compiled, exported):
    graphs = cli("inspect", compiled, "--json").json["graphs"]
    assert len(list(compiled.glob("*.bin"))) == len(graphs) == 4
    assert {graph["binary"]["soc"] for graph in graphs} == {"sm8750"}
    assert graphs[0]["source"] == str(exported() / "PromptProcessor_1_of_2.onnx")
    assert cli("parity", compiled, "--ids", "1,50,60", "-n", 3, "--json").json["verdict"] == "match"


def test_a_changed_source_is_not_used(cli, compiled, exported, tmp_path):
    source, bundle = (shutil.copytree(exported(), tmp_path / "source"), shutil.copytree(compiled, tmp_path / "bins"))
    manifest = json.loads((bundle / "bundle.json").read_text())
    manifest["compiled"]["source"] = str(source)
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    assert open_bundle(bundle).graphs[0].source
    (source / "weights_1_of_2.data").write_bytes((source / "weights_1_of_2.data").read_bytes()[::-1])
    assert open_bundle(bundle).graphs[0].source is None
    assert cli("run", bundle, "--ids", "1", "--backend", "ort").refused("--backend htp")


def test_onnx_is_compiled_once_into_the_cache(htp, cli, exported):
    def run():
        result = cli("run", exported("neox", shards=1), "--ids", "1,50", "-n", 2, "--backend", "htp", "--json").json
        return result, {path: path.stat().st_mtime_ns for path in entry_path("binaries", "0").parent.glob("*.bin")}

    first = run()
    assert first[1]
    assert run() == first


@pytest.mark.parametrize(("sent", "words"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "no answer in 5 s")])
def test_a_crash_or_hang_becomes_a_message(compiled, sent, words):
    with HtpBackend(timeout=5) as backend:
        scheduler = Scheduler(open_bundle(compiled), backend)
        scheduler.prefill([1])
        [worker] = [child for child in psutil.Process().children() if "htp_worker" in " ".join(child.cmdline())]
        worker.send_signal(sent)
        with pytest.raises(QnnRunnerError, match=words):
            scheduler.prefill([5])


def test_nothing_falls_back_to_the_cpu(htp, cli, exported, tmp_path):
    def use_sinh(model):
        next(node for node in model.graph.node if node.op_type == "Sigmoid").op_type = "Sinh"
        return True

    bundle = edited_copy(exported(), tmp_path / "bundle", use_sinh, "PromptProcessor_1*.onnx")
    assert cli("compile", bundle, "-o", "out", "--no-verify").refused("PromptProcessor_1_of_2.onnx", "wholly")
    assert not (tmp_path / "out").exists()


def test_a_cut_binary_is_named_even_unverified(cli, compiled, tmp_path):
    binary = shutil.copytree(compiled, tmp_path / "bins") / "PromptProcessor_1_of_2.bin"
    binary.write_bytes(binary.read_bytes()[:5000])
    assert cli("run", "bins", "--ids", "1", "--no-verify").refused(binary.name)


def test_without_the_wheel_only_htp_is_refused(cli, exported, monkeypatch):
    monkeypatch.setattr(qnn, "available", lambda: False)
    assert cli("run", exported(), "--ids", "1", "--backend", "htp").refused("onnxruntime-qnn", "--backend ort")
    assert cli("parity", exported(), "--ids", "1", "-n", 2).status == 0


def test_an_unknown_soc_lists_the_known_ones(cli, exported):
    assert cli("compile", exported(), "-o", "out", "--soc", "m1").refused("m1", "sm8650")
