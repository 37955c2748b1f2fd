import json
import shutil
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from android_push import Phone, open_adb_backend
from context_bins.compiling import qnn
from context_bins.system.child import Child
from qnn_runner import HtpBackend, QnnRunnerError, Scheduler, open_bundle
from qnn_runner.backends.protocol import Call, Slice, run_alone
from qnn_runner.trace import Recorder
from tests.support.backend_contract import BackendContract
from tests.support.models import some_ids
from tests.support.phone import stand_in_sdk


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
        if not (daemon.root / "stand-in").exists():
            shutil.copytree(worker, daemon.root / "stand-in").chmod(0o755)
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
