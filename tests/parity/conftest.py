import pytest

from qnn_runner import open_bundle
from tests.support.host import App
from tests.support.models import some_ids


@pytest.fixture(scope="module")
def dumped(layout, checkpoint, tmp_path_factory):
    """A bundle, and the dump that an app with those habits writes of it."""

    def make(name="current", length=11, count=4, write=None, bundle=None, **habits):
        app = App(bundle or layout(name), checkpoint(), **habits)
        app.generate(some_ids(length), count)
        folder = app.write(tmp_path_factory.mktemp("dump"), **(write or {}))
        return open_bundle(bundle or layout(name), model=checkpoint(), verify=False), folder

    return make
