"""The real Genie of QAIRT 2.48 and 2.51, with configs that qai-hub-models wrote: `make interop-genie`."""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from context_bins import open_bundle
from parity import check_dump
from tests.support.genie import ask_genie
from tests.support.layouts import CONTEXT, stand_in_bundle

pytestmark = pytest.mark.exporters

PACKAGES = Path(__file__).parents[2] / ".exporters/genie"
CACHE_FILES = {"2.48": "kv-cache.primary.qnn-htp", "2.51": "kv-slot-0.primary.qnn-htp"}


@pytest.fixture(scope="module", params=CACHE_FILES)
def release(request):
    return request.param


def qnn_runner(release, *arguments):
    """In a process that has that release's wheel."""
    paths = [*([PACKAGES] if release == "2.48" else []), Path(__file__).parents[2]]
    command = [sys.executable, "-c", "from qnn_cli import main; main()", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["llama", "llama3"])  # RoPE with the backend, and with the model
def shipped(request, release, checkpoint, tmp_path_factory):
    """Binaries by that release's compiler, with the three configs that AI Hub puts beside them."""
    model, folder = checkpoint(request.param, ascii_only=True), tmp_path_factory.mktemp("shipped")
    bundle = folder / "bins"
    qnn_runner(release, "compile", stand_in_bundle(model, folder / "onnx"), "--model", model, "-o", bundle)
    assert open_bundle(bundle).graphs[0].binary.compiler.startswith(release)

    # The package's own imports need another environment, and this module needs none of them.
    theirs = runpy.run_path(str(PACKAGES / "qai_hub_models/models/templates/llm/llm_helpers.py"))
    config, files = transformers.AutoConfig.from_pretrained(model), sorted(path.name for path in bundle.glob("*.bin"))
    for name, root in (("genie_config.json", "dialog"), ("text-generator.json", "text-generator")):
        written = theirs["create_genie_config"](CONTEXT, config, "rope", files, top_level_key=root)
        (bundle / name).write_text(json.dumps(written, indent=4))
    assert theirs["save_htp_config_for_genie_bundle"]({"hexagon": "v75", "soc-model": "57"}, bundle)
    return bundle, config.rope_parameters["rope_theta"]


def with_another_theta(bundle, theta, out):
    config = shutil.copytree(bundle, out) / "genie_config.json"
    config.write_text(config.read_text().replace(f'"rope-theta": {theta:.0f}', '"rope-theta": 10000'))
    return out


def test_as_written_there_is_no_fault(release, shipped):
    report = json.loads(qnn_runner(release, "parity", shipped[0], "--genie", "-p", "Why?", "-n", 5, "--json"))
    assert (report["verdict"], report["findings"]) == ("match", [])


def test_a_wrong_theta_is_named(release, shipped, tmp_path):
    bundle = with_another_theta(*shipped, tmp_path / "b")
    [found] = json.loads(qnn_runner(release, "parity", bundle, "--genie", "-p", "Why?", "-n", 5, "--json"))["findings"]
    assert (found["cause"], found["confirmed"], found["layer"]) == ("rope-theta", True, 0)
    assert found["values"]["theta"] == pytest.approx(10000, rel=0.01)
    assert found["fix"].startswith("In genie_config.json, set") and found["fix"].endswith(f"to {shipped[1]:.0f}.")


def test_a_state_that_an_app_saved_after_two_turns(release, shipped, tmp_path):
    libraries = PACKAGES / "onnxruntime_qnn" if release == "2.48" else None
    for bundle, causes in ((shipped[0], []), (with_another_theta(*shipped, tmp_path / "b"), ["rope-theta"])):
        state = tmp_path / f"state of {bundle.name}"
        ask_genie(bundle, ["Why is it?", "Oo"], 3, state, libraries=libraries)
        assert (state / CACHE_FILES[release]).exists()
        assert [found.cause for found in check_dump(open_bundle(bundle), state).findings] == causes
