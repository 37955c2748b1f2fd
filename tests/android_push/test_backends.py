import getpass
import json
import re
import shutil
import signal
import subprocess
import threading
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from android_push import Phone, open_adb_backend
from context_bins import compile_bundle
from context_bins.compiling import qnn
from context_bins.system.child import Child
from graph_split import export
from qnn_runner import HtpBackend, QnnRunnerError, Scheduler, open_bundle
from qnn_runner.backends.protocol import Call, Slice, run_alone
from qnn_runner.trace import Recorder
from tests.support import llama_cpp
from tests.support.backend_contract import BackendContract
from tests.support.models import some_ids
from tests.support.phone import ROOT, SERIAL, install_stand_ins, stand_in_sdk


@pytest.fixture
def bundle(compiled):
    return open_bundle(compiled)


class TestWorker(BackendContract):
    @pytest.fixture
    def backend(self, daemon, worker, bundle):
        with open_adb_backend(Phone(worker=worker), bundle) as backend:
            yield backend


def described(graph):
    def side(specs):
        types = [helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)) for spec in specs]
        return [
            {"name": s.name, "shape": s.shape, "size": s.nbytes, "type": t} for s, t in zip(specs, types, strict=True)
        ]

    wrapper = qnn.wrapper(graph, graph.binary).SerializeToString().hex()
    return {
        "name": graph.binary.graph_name,
        "wrapper": wrapper,
        "inputs": side(graph.inputs),
        "outputs": side(graph.outputs),
    }


class TestNetRun(BackendContract):
    @pytest.fixture
    def backend(self, daemon, worker, bundle, tmp_path):
        install_stand_ins(daemon, worker)
        for graph in bundle.graphs:
            (daemon.root / f"stand-in/{graph.binary.path.name}.json").write_text(json.dumps([described(graph)]))
        Phone().clean()
        with open_adb_backend(Phone(sdk=stand_in_sdk(tmp_path / "sdk")), bundle) as backend:
            yield backend
        Phone().clean()

    def test_independent_calls_share_an_invocation_of_the_right_graph(self, backend, bundle, daemon):
        with Recorder(HtpBackend()) as recorder:
            list(Scheduler(bundle, recorder).replay([1], [8, 9, 10]))
        traced = [call for call in recorder.trace if call.graph is bundle.pipelines[1].graphs[0]]
        graph = replace(traced[0].graph, binary=replace(traced[0].graph.binary, graph_index=1, graph_count=3))
        (daemon.root / f"stand-in/{graph.binary.path.name}.json").write_text(json.dumps([None, described(graph), None]))
        calls = [
            Call(graph, {spec.name: f"{call.step} {spec.name}" for spec in (*graph.inputs, *graph.outputs)})
            for call in traced
        ]
        for call, old in zip(calls, traced, strict=True):
            for spec in (*graph.inputs, *graph.outputs):
                backend.allocate(call.buffers[spec.name], spec)
            for name in old.inputs:
                backend.write(Slice(call.buffers[name]), old.inputs[name])
        (daemon.scratch / "invocations").unlink(missing_ok=True)
        backend.run(calls)
        assert (daemon.scratch / "invocations").read_text() == "__,list.txt,__\n"
        for call, old in zip(calls, traced, strict=True):
            np.testing.assert_array_equal(
                backend.read(Slice(call.buffers[graph.exit.name])), old.outputs[graph.exit.name]
            )
        assert run_alone(backend, graph, traced[0].inputs).keys() == traced[0].outputs.keys()


def test_run_and_parity_give_the_bytes_of_htp(cli, daemon, worker, compiled, tmp_path):
    results = []
    for flags in (["htp"], ["adb", "--worker", worker]):
        common = [compiled, "--ids", some_ids(11), "-n", 4, "--backend", *flags, "--json"]
        assert cli("run", *common, "--record", flags[0]).status == 0
        files = {
            path.relative_to(tmp_path / flags[0]): path.read_bytes() for path in (tmp_path / flags[0]).rglob("*.raw")
        }
        results.append(
            (
                files,
                {
                    key: cli_report[key]
                    for cli_report in [cli("parity", *common).json]
                    for key in ("verdict", "shards", "logits")
                },
            )
        )
    assert results[0] == results[1]
    assert len(results[0][0]) > 100 and results[0][1]["verdict"] == "match"


def test_decoding_sends_no_cache(daemon, worker, bundle, monkeypatch):
    sent, send = [], Child.send
    monkeypatch.setattr(Child, "send", lambda child, data: (sent.append(data), send(child, data)))
    with Recorder(open_adb_backend(Phone(worker=worker), bundle)) as recorder:
        list(Scheduler(bundle, recorder).replay(some_ids(11), [8, 9, 10]))
    rows = [
        call.outputs[port.new.name][0, 0, 0].tobytes()
        for call in recorder.trace
        for port in call.graph.cache
        if port.kind == "value"
    ]
    assert len(rows) == 20
    assert not any(row in b"".join(sent) for row in rows)


@pytest.mark.parametrize(("sent", "words"), [(signal.SIGKILL, "ended"), (signal.SIGSTOP, "no answer in 6 s")])
def test_losing_the_daemon_mid_run(daemon, worker, bundle, sent, words):
    Phone(worker=worker).push_bundle(bundle)
    with open_adb_backend(Phone(worker=worker, timeout=6), bundle) as backend:
        scheduler = Scheduler(bundle, backend)
        first = scheduler.prefill([1, 50])
        threading.Timer(0.02, daemon.process.send_signal, [sent]).start()
        with pytest.raises(QnnRunnerError, match=f"{words}.*adb devices"):
            list(scheduler.replay([7] * 25, []))
    daemon.start()
    with open_adb_backend(Phone(worker=worker), bundle) as backend:
        np.testing.assert_array_equal(Scheduler(bundle, backend).prefill([1, 50]), first)


def test_a_load_failure_is_explained(cli, daemon, worker, compiled, tmp_path):
    binary = shutil.copytree(compiled, tmp_path / "cut") / "PromptProcessor_1_of_2.bin"
    binary.write_bytes(binary.read_bytes()[:5000])
    assert cli("run", "cut", "--ids", "1", "--no-verify", "--backend", "adb", "--worker", worker).refused(
        binary.name, "not a whole", "measured"
    )


def test_a_download_through_net_run(daemon, worker, download, tmp_path):
    """The stand-in runs an unshared twin of whichever graph it is asked for."""
    folder, by_file = install_stand_ins(daemon, worker), {}
    for graph, twin in sorted(download.twins.items(), key=lambda pair: pair[0].binary.graph_index):
        shutil.copy(twin.binary.path, folder)
        entry = described(twin) | {"name": graph.binary.graph_name, "place": "/stand-in/wrapper.onnx"}
        by_file.setdefault(graph.binary.path.name, []).append(entry)
    for name, graphs in by_file.items():
        (folder / f"{name}.json").write_text(json.dumps(graphs))
    with open_adb_backend(Phone(sdk=stand_in_sdk(tmp_path / "sdk"), soc="sm8650"), download.open()) as backend:
        said = list(Scheduler(download.open(), backend).generate(some_ids(19), 3))
    with HtpBackend() as backend:
        assert said == list(Scheduler(open_bundle(download.scratch / "apart"), backend).generate(some_ids(19), 3))


def test_a_download_through_the_worker(daemon, download, tmp_path):
    shutil.copy(ROOT / "tests/android_push/stand_in_worker.py", tmp_path / "qnn_worker")
    with Recorder(open_adb_backend(Phone(worker=tmp_path, soc="sm8650"), download.open())) as recorder:
        list(Scheduler(download.open(), recorder).replay(some_ids(19), [8, 9]))
    calls = (daemon.scratch / "calls").read_text().splitlines()
    assert calls == [f"{download.true_name(call.graph)} 1" for call in recorder.trace]
    assert len(set(calls)) == 8


def test_genie_on_the_phone(cli, daemon, worker, checkpoint, tmp_path):
    install_stand_ins(daemon, worker)
    source = export(checkpoint("llama3", ascii_only=True), tmp_path / "onnx", shards=2, chunk=8, context=96)
    config = compile_bundle(open_bundle(source), tmp_path / "it's mine") / "genie_config.json"
    config.write_text(config.read_text().replace('"Prompt', '"/data/local/tmp/app/Prompt'))
    asked = ["parity", config.parent, "-p", "Why is the sky so blue?", "-n", 4, "--genie", "--backend", "adb", "--json"]
    Phone().clean()
    assert cli(*asked).refused("genie-t2t-run", "--sdk")
    asked += ["--sdk", stand_in_sdk(tmp_path / "sdk")]
    assert cli(*asked).json["verdict"] == "match"
    config.write_text(config.read_text().replace("50000.0", "10000"))
    [found] = cli(*asked).json["findings"]
    assert (found["cause"], found["confirmed"]) == ("rope-theta", True)
    config.write_text(config.read_text().replace('"basic"', '"unheard-of"'))
    assert cli(*asked).refused("saved no state", "dialog")
    assert not list(daemon.home.glob("call-*"))


def test_the_selftest_tells_each_route_and_no_names(cli, daemon, worker, tmp_path):
    """Shared weights crash the emulator behind this daemon, which gives a route that fails."""
    assert cli("device", "selftest", "--worker", worker, "--soc", "sm8650", "-o", "told.json").status == 1
    text = (tmp_path / "told.json").read_text()
    results = {route["name"]: route["result"] for route in json.loads(text)["routes"]}
    assert results == {
        "HTP on the emulator": "match",
        "Genie on the emulator": "match",
        "The worker on the phone": "match",
        "The worker on the phone, shared weights": "failed",
    }
    assert not any(name in text for name in (SERIAL, str(worker), f"/{getpass.getuser()}", "/tmp/tmp"))


def test_a_program_of_executorch_on_the_phone(cli, daemon, worker, adaptor, samples):
    folder = samples / "executorch-1.6"
    asked = ["run", folder, "--ids", some_ids(40), "-n", 3, "--json"]
    assert cli(*asked, "--backend", "adb", "--worker", worker, "--soc", "sm8650").json["ids"] == cli(*asked).json["ids"]


def test_llama_cpp_on_the_phone(cli, daemon, checkpoint, tmp_path):
    """The real program, with the libraries of its environment where an Android system would have its own."""
    model, libraries = checkpoint(**llama_cpp.SIZES), daemon.root / "llama-libraries"
    libraries.mkdir(exist_ok=True)
    programs = [llama_cpp.BUILD / "bin/llama-completion", *llama_cpp.BUILD.glob("lib/libggml*.so")]
    needed = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    for name, path in set(re.findall(r"(\S+) => (\S*\.llama/\S+)", needed)):
        if not name.startswith(("libllama", "libggml")):
            shutil.copy(path, libraries / name)
    build = tmp_path / "it's a build"
    build.mkdir()
    for path in (*llama_cpp.BUILD.glob("lib/libllama*.so*"), *llama_cpp.BUILD.glob("lib/libggml*.so*")):
        (build / path.name).symlink_to(path)
    (build / "libllama-program.so").symlink_to(llama_cpp.BUILD / "bin/llama-completion")
    script = 'LD_LIBRARY_PATH="$LD_LIBRARY_PATH:/llama-libraries" exec ./libllama-program.so "$@"'
    (build / "llama-completion").write_text(f"#!/system/bin/sh\n{script}\n")
    path = llama_cpp.write_gguf(model, tmp_path / "model.gguf", "Q8_0")
    asked = ["parity", path, "--model", model, "--llama-cpp", build, "--backend", "adb", "-n", 3, "--json"]
    assert cli(*asked).json["verdict"] == "match"
    [found] = cli(*asked, "--llama-flags=--rope-freq-base 100").json["findings"]
    assert found["cause"] == "rope-theta"
    assert cli(*asked, "--llama-flags=--no-such-flag").refused("saved no session")
