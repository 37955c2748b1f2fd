"""The generated header, through the example host. PyTorch judges what that feeds."""

import os
import subprocess
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import pytest

from graph_split import export
from parity import check_dump
from qnn_runner import open_bundle
from tests.support.c_host import COMPILERS, EXAMPLES, STRICT, run_c_host
from tests.support.graph_faults import edited_copy
from tests.support.layouts import stand_in_bundle
from tests.support.models import some_ids, true_greedy

LAYOUTS = ["current", "legacy", "current-quantized", "legacy-quantized"]
PROMPT = some_ids(13)
ORT_HEADERS = Path(os.environ.get("ORT_HEADERS", "")).resolve()
ODD_NAME = 'x"*/??/\\ `|<b>\n# \x1b é'


@pytest.fixture(scope="module")
def opened(layout, exported, checkpoint, tmp_path_factory):
    others = {
        "w8a16": lambda: exported(precision="w8a16"),
        "sliding": lambda: exported("gemma3"),
        "one window": lambda: exported("mistral"),
        "scaled RoPE": lambda: exported("phi3"),
        "two contexts": lambda: export(
            checkpoint(), tmp_path_factory.mktemp("b"), shards=2, chunk=8, context=32, smaller_contexts=[16]
        ),
    }

    @cache
    def make(name):
        if name in others:
            return open_bundle(others[name]())
        is_native = name == "native"
        folder = stand_in_bundle(checkpoint(), tmp_path_factory.mktemp("b"), True) if is_native else layout(name)
        return open_bundle(folder, model=checkpoint())

    return make


def test_the_example_is_short():
    assert len((EXAMPLES / "host.c").read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("name", "language"),
    [
        *((name, language) for name in LAYOUTS for language in COMPILERS),
        *((name, "C") for name in ("current-half", "w8a16", "native", "sliding", "one window", "scaled RoPE")),
        ("two contexts", "C++"),
    ],
)
def test_the_example_hosts_dump_matches(opened, tmp_path, name, language):
    report = check_dump(opened(name), run_c_host(opened(name), tmp_path, PROMPT, 7, language))
    assert (report.verdict, report.findings) == ("match", [])
    assert report.prompt_ids == PROMPT


def test_a_header_that_is_wrong_does_not_match(opened, tmp_path):
    def one_position_late(header):
        return header.replace("float angle = position *", "float angle = (position + (step.count == 1)) *")

    dump = run_c_host(opened("current"), tmp_path, PROMPT, 4, edit=one_position_late)
    assert check_dump(opened("current"), dump).findings[0].cause == "position-offset"


@pytest.mark.skipif("ORT_HEADERS" not in os.environ, reason="ONNX Runtime's C header comes with `make test-phone`")
@pytest.mark.parametrize("language", COMPILERS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_example_on_onnx_runtimes_c_api(opened, checkpoint, cli, tmp_path, name, language):
    bundle, [header] = opened(name), ORT_HEADERS.rglob("onnxruntime_c_api.h")
    [runtime] = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    assert cli("header", bundle.folder, "--model", checkpoint()).status == 0
    sources = [EXAMPLES / "host.c", EXAMPLES / "run_on_onnxruntime.c", "-I", "qnn-host", "-isystem", header.parent]
    linking = ["-x", "none", runtime, "-lm", f"-Wl,-rpath,{tmp_path}", "-o", "host"]
    subprocess.run([*COMPILERS[language], *STRICT, *sources, *linking], check=True)
    words = [tmp_path / "host", tmp_path / "dump", "4", *map(str, PROMPT)]
    answer = subprocess.run(words, cwd=bundle.folder, check=True, capture_output=True, text=True).stdout
    assert check_dump(bundle, tmp_path / "dump").verdict == "match"
    assert "quantized" in name or [*map(int, answer.split())] == true_greedy(checkpoint(), PROMPT, 4)


def test_odd_names_stay_text(cli, exported, tmp_path):
    def rename(model):
        for node in model.graph.node:
            node.input[:] = [ODD_NAME if name == "attention_mask" else name for name in node.input]
        next(value for value in model.graph.input if value.name == "attention_mask").name = ODD_NAME
        onnx.checker.check_value_info(model.graph.input[0])
        return True

    folder = edited_copy(exported(), tmp_path / "odd", rename)
    assert cli("header", folder, "--no-verify", "--rename", f"{ODD_NAME}=attention_mask", "-o", "out").status == 0
    (tmp_path / "names.c").write_text(
        '#include <stdio.h>\n#include "out/qnn_host.h"\n'
        "int main(void) { for (int i = 0; i < qnn_graphs[0]->inputs; i++) puts(qnn_graphs[0]->tensors[i].name); }"
    )
    subprocess.run([*COMPILERS["C"], *STRICT, "names.c", "-o", "names"], check=True)
    assert f"\n{ODD_NAME}\n" in subprocess.run(["./names"], capture_output=True, text=True, check=True).stdout
    page = (tmp_path / "out/HOST_CONTRACT.md").read_text()
    rows = [line for line in page.splitlines() if line.startswith("|")]
    assert {row.replace("\\|", "").count("|") for row in rows} == {6}
    assert '`` x"*/??/\\ `\\|<b>\\n# \\x1b é ``' in page


def test_with_no_bundle_the_dump_header_is_printed(cli):
    assert "qnn_dump_tensor" in cli("header").out
    assert cli("header", "-o", "out").refused("-o goes with a bundle")
