"""Where the wheel of onnxruntime-qnn is installed."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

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
