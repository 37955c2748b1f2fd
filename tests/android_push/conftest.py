import os

import pytest

from context_bins import compile_bundle, open_bundle
from tests.support.phone import Daemon, worker_folder


@pytest.fixture(scope="session")
def rig():
    if not os.environ.get("PHONE"):
        pytest.skip("needs root and a network of its own for adbd: run `make test-phone`")


@pytest.fixture(scope="session")
def _daemon(rig):
    yield (daemon := Daemon())
    daemon.stop()


@pytest.fixture
def daemon(_daemon, monkeypatch):
    for name in ("ANDROID_SERIAL", "QNN_SDK_ROOT", "QNN_RUNNER_WORKER"):
        monkeypatch.delenv(name, raising=False)
    _daemon.start()
    return _daemon


@pytest.fixture(scope="session")
def worker(rig, htp, tmp_path_factory):
    return worker_folder(tmp_path_factory.mktemp("worker"))


@pytest.fixture(scope="session")
def compiled(rig, htp, exported, tmp_path_factory):
    return compile_bundle(open_bundle(exported()), tmp_path_factory.mktemp("compiled") / 'it\'s "my" $HOME; `model`')
