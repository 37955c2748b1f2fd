"""Text as people really save and paste it reads like a clean one."""

import io
import os
import shutil
import sys

import pytest

from qnn_cli.options import parse_ids

TEXT = "Why is\nthe sea é so?\n"
FORMS = {
    "UTF-16 with a BOM": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with none": lambda text: text.encode("utf-16-le"),
    "UTF-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
}


@pytest.fixture
def prompt_ids(cli, exported):
    return lambda *flags: cli("run", exported(context=96), *flags, "-n", 1, "--json").json["prompt_ids"]


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_file(prompt_ids, tmp_path, form):
    (tmp_path / "prompt").write_bytes(FORMS[form](TEXT))
    assert prompt_ids("--prompt-file", "prompt") == prompt_ids("-p", TEXT[:-1])


def test_blank_lines_after_a_prompt(prompt_ids, tmp_path):
    (tmp_path / "prompt").write_text(f"{TEXT}\n  \n", encoding="utf-8")
    assert prompt_ids("--prompt-file", "prompt") == prompt_ids("-p", TEXT[:-1])


def test_a_text_to_score(cli, exported, tmp_path):
    (tmp_path / "clean").write_text(TEXT)
    (tmp_path / "saved").write_bytes(FORMS["UTF-16 with a BOM"](TEXT))
    clean, saved = (cli("eval", exported(), "--text", name, "--json").json for name in ("clean", "saved"))
    assert clean == saved


def test_what_is_no_text_is_refused(cli, exported, tmp_path):
    (tmp_path / "prompt").write_bytes(b"some\0thing")
    assert cli("run", exported(), "--prompt-file", "prompt").refused("NUL", "Save it as UTF-8")


def test_standard_input_and_a_pipe(prompt_ids, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode())))
    assert prompt_ids("--prompt-file", "-") == prompt_ids("-p", TEXT[:-1])
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode())
    os.close(writing)
    assert prompt_ids("--prompt-file", f"/dev/fd/{reading}") == prompt_ids("-p", TEXT[:-1])
    os.close(reading)


@pytest.mark.parametrize("form", FORMS)
def test_every_text_file_of_a_bundle_and_its_checkpoint(cli, exported, checkpoint, tmp_path, form):
    def outcome(bundle, model):
        report = cli("parity", bundle, "--model", model, "-p", "Why?", "-n", 2, "--json").json
        return report["verdict"], report["prompt_ids"], report["generated"], report["notes"]

    originals = {"bundle": exported(), "model": checkpoint()}
    for name, original in originals.items():
        for path in shutil.copytree(original, tmp_path / name).glob("*.j*"):
            path.write_bytes(FORMS[form](path.read_text()))
    assert outcome(*originals) == outcome(*originals.values())


def test_a_text_file_that_says_something_else_is_still_altered(cli, exported, tmp_path):
    config = shutil.copytree(exported(), tmp_path / "bundle") / "config.json"
    config.write_text(config.read_text().replace("500000", "100000"))
    assert cli("run", "bundle", "--ids", 1).refused("config.json", "altered")


@pytest.mark.parametrize(
    "text",
    [
        "1,17",
        "tensor([[1, 17]])",
        "tensor([[ 1, 17]], device='cuda:0', dtype=torch.int32)",
        "array([ 1, 17], shape=(2,), dtype=int32)",
        "[np.int64(1), np.int64(17)]",
        "(1, 17)",
        "{1, 17};",
        "[ 1\n 17]",
        "1, 17,\r",
    ],
)
def test_ids(text):
    assert parse_ids(text, "--ids") == [1, 17]


@pytest.mark.parametrize(
    ("text", "words"), [("1,2.5", "'2.5'"), ("tensor([1, ..., 9])", ".tolist()"), ("0x11", "0x11")]
)
def test_what_are_no_ids(cli, exported, text, words):
    result = cli("run", exported(), "--ids", text)
    assert result.refused("--ids", words)
    assert "literal" not in result.err
