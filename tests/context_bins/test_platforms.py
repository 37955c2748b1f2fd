"""Where the wheel of onnxruntime-qnn is installed, and whether it has an NPU to run on."""

import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from context_bins.compiling import qnn

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(
    ("system", "machine", "has_a_wheel"),
    [
        ("win32", "AMD64", True),
        ("win32", "ARM64", True),
        ("win32", "x86", False),
        ("linux", "x86_64", True),
        ("darwin", "arm64", False),
    ],
)
def test_it_is_required_where_it_has_a_wheel(system, machine, has_a_wheel):
    [wheel] = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "onnxruntime-qnn"]
    assert wheel.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == has_a_wheel


@pytest.mark.parametrize(("library", "is_emulated"), [("HtpPrepare.dll", True), ("QnnHtpV73Stub.dll", False)])
def test_x64_python_on_windows_goes_by_the_libraries(htp, monkeypatch, tmp_path, library, is_emulated):
    (tmp_path / library).touch()
    with monkeypatch.context() as patch:
        patch.setattr(qnn, "library_folder", lambda: tmp_path)
        patch.setattr(sys, "platform", "win32")
        assert qnn.is_emulated() == is_emulated
