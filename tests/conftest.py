import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, settings

from context_bins.compiling import qnn
from context_bins.runtimes import adaptor as own_reader
from graph_split import export
from parity.report import failures
from qnn_cli import main
from tests.support.download import Download
from tests.support.foreign import legacy_bundle, with_quantized_edges
from tests.support.models import make_checkpoint, some_ids

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, phases=[Phase.generate]
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["QNN_RUNNER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def failed_stages(monkeypatch):
    """For a user, a stage that raises costs a note. Here it fails the test, unless that takes it off this list."""
    errors, as_a_note = [], failures.failure_note
    monkeypatch.setattr(failures, "failure_note", lambda stage, error: errors.append(error) or as_a_note(stage, error))
    yield errors
    if errors:
        raise errors[0]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda kind="llama", **options: make_checkpoint(tmp_path_factory.mktemp(kind), kind, **options))


@pytest.fixture(scope="session")
def exported(checkpoint, tmp_path_factory):
    """Shared between tests, so never edited in place."""

    @cache
    def make(kind="llama", shards=2, chunk=8, context=32, **options):
        out = tmp_path_factory.mktemp("bundle")
        return export(checkpoint(kind), out, shards=shards, chunk=chunk, context=context, **options)

    return make


@pytest.fixture(scope="session")
def layout(exported, checkpoint, tmp_path_factory):
    """By name: "current" or "legacy", alone or with "-quantized" or "-half" edges."""

    @cache
    def make(name):
        out, (base, _, edges) = tmp_path_factory.mktemp(name), name.partition("-")
        if edges:
            return with_quantized_edges(make(base), checkpoint(), out, some_ids(24), half=edges == "half")
        return legacy_bundle(checkpoint(), out) if base == "legacy" else exported()

    return make


@pytest.fixture(scope="session")
def htp():
    if not qnn.available():
        pytest.skip("onnxruntime-qnn has no wheel for this platform")


@pytest.fixture(scope="session")
def adaptor(htp):
    if not own_reader.find_adaptor():
        pytest.skip("ExecuTorch has its module for QNN on x86 Linux alone")


@pytest.fixture
def no_adaptor(monkeypatch):
    monkeypatch.setattr(own_reader, "find_adaptor", lambda: None)


@pytest.fixture(scope="session")
def download(htp, checkpoint, tmp_path_factory):
    return Download(checkpoint(), tmp_path_factory.mktemp("download"))


@pytest.fixture(scope="session")
def samples():
    if "QNN_RUNNER_SAMPLES" not in os.environ:
        pytest.skip("QNN_RUNNER_SAMPLES is not set")
    return Path(os.environ["QNN_RUNNER_SAMPLES"])


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status in (0, 1), self.err
        return json.loads(self.out)

    def refused(self, *words):
        assert self.status == 2, self.out
        [message] = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert "a bug in" not in message
        for word in words:
            assert str(word) in message
        return True


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        words = [",".join(map(str, word)) if isinstance(word, list) else str(word) for word in arguments]
        with pytest.raises(SystemExit) as end:
            main(words)
        return Result(end.value.code, *capsys.readouterr())

    return run
