"""What is settled before anything is sent to a phone."""

import json
import shutil

import pytest

from android_push import Phone
from android_push.genie import require_sdk
from android_push.phone import bundle_files, folder_for
from android_push.sdk import Sdk
from context_bins import QnnRunnerError, compile_bundle, open_bundle
from context_bins.bundles.genie import find_genie_config
from parity import check_genie
from qnn_runner.genie.job import make_job
from tests.support.genie import with_a_forecast
from tests.support.phone import stand_in_sdk


@pytest.fixture(scope="module")
def binaries(htp, exported, tmp_path_factory):
    return compile_bundle(open_bundle(exported(shards=1)), tmp_path_factory.mktemp("genie") / "bins")


def compiled_by(version, binaries, out):
    manifest = shutil.copytree(binaries, out) / "bundle.json"
    keys = json.loads(manifest.read_text())
    keys["compiled"]["compiler"] = version
    manifest.write_text(json.dumps(keys))
    return open_bundle(out, verify=False)


@pytest.mark.parametrize(
    ("sdk", "compiler", "words"),
    [("2.48.0", "2.51.0", "older than the compiler"), ("2.42.0", "2.42.0", "2.48 to 2.51")],
)
def test_an_sdk_that_cannot_work_is_refused_before_adb_is_used(binaries, tmp_path, sdk, compiler, words):
    phone = Phone.__new__(Phone)  # it has no adb
    phone.sdk = Sdk(stand_in_sdk(tmp_path / "sdk", sdk))
    with pytest.raises(QnnRunnerError, match=words):
        check_genie(compiled_by(compiler, binaries, tmp_path / "b"), "Hi", 2, raw=True, phone=phone)


@pytest.mark.parametrize("version", ["2.48.0", "2.51.0", "2.60.0"])
def test_an_sdk_that_may_work_needs_only_genie(binaries, tmp_path, version):
    sdk, bundle = Sdk(stand_in_sdk(tmp_path / "sdk", version)), compiled_by("2.42.0", binaries, tmp_path / "b")
    require_sdk(sdk, bundle)
    (sdk.root / "bin/aarch64-android/genie-t2t-run").unlink()
    with pytest.raises(QnnRunnerError, match="genie-t2t-run"):
        require_sdk(sdk, bundle)


def test_the_forecast_prefix_is_sent(binaries, tmp_path):
    config = shutil.copytree(binaries, tmp_path / "b") / "genie_config.json"
    keys = json.loads(config.read_text())
    with_a_forecast(keys["dialog"])
    config.write_text(json.dumps(keys).replace(': "forecast-prefix"', ': "/data/local/tmp/app/forecast-prefix/"'))
    with pytest.raises(QnnRunnerError, match="forecast-prefix"):
        make_job(find_genie_config(config.parent), "Hi", 2)

    prefix = config.parent / "forecast-prefix/kv-cache.primary.qnn-htp"
    prefix.parent.mkdir()
    prefix.touch()
    job = make_job(find_genie_config(config.parent), "Hi", 2)
    assert prefix in job.files
    assert job.config["dialog"]["ssd-q1"]["forecast-prefix-name"] == "forecast-prefix"
    pushed = bundle_files(open_bundle(config.parent))
    assert pushed[f"{folder_for(config.parent)}/forecast-prefix/{prefix.name}"] == prefix
