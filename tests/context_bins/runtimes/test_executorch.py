"""A program that ExecuTorch's own script has made. tests/interop makes more."""

import shutil

import numpy as np
import pytest

from context_bins import QnnRunnerError, open_bundle
from context_bins.runtimes.adaptor import INSTALL
from context_bins.runtimes.pte_file import read_methods
from parity import check_dump
from qnn_runner import HtpBackend, Scheduler
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import Recorder
from tests.support.models import altered_checkpoint, some_ids

pytestmark = pytest.mark.slow

PROMPT = some_ids(40)


@pytest.fixture(scope="module")
def program(adaptor, samples):
    return samples / "executorch-1.6/hybrid_llama_qnn.pte"


@pytest.fixture(scope="module")
def bundle(program):
    return open_bundle(program, model=program.with_name("checkpoint"))


def runners_logits(bundle, path, prompt):
    """A stand-in for `--dump_logits_path`: all rows of each call. Gives the tokens that were chosen."""
    with Recorder(HtpBackend()) as recorder:
        chosen = list(Scheduler(bundle, recorder).generate(prompt, 5))
    path.write_bytes(b"".join(call.outputs["logits"].tobytes() for call in recorder.trace if call.graph.predicts))
    return chosen


def test_roles_come_from_the_wiring(cli, program):
    graphs = cli("inspect", program, "--json").json["graphs"]
    shapes = [(each["shard"], each["chunk"], each["context"], each["layers"]) for each in graphs]
    assert shapes == [(1, 32, 160, [0, 1]), (1, 1, 160, [0, 1]), (2, 32, 160, [2, 3]), (2, 1, 160, [2, 3])]
    assert {(each["binary"]["path"], each["binary"]["shares_weights"]) for each in graphs} == {(str(program), False)}


def test_it_matches_its_checkpoint_and_no_other(cli, program, tmp_path):
    model, asked = program.with_name("checkpoint"), ["--ids", PROMPT, "-n", 3, "--json"]
    assert cli("parity", program.parent, "--model", model, *asked).json["verdict"] == "match"
    shutil.copytree(model, tmp_path / "writable", copy_function=shutil.copyfile).chmod(0o755)
    other = altered_checkpoint(
        tmp_path / "writable",
        tmp_path / "other",
        lambda name, old: old.flip(1) if "2.self_attn.v_proj" in name else old,
    )
    first, last = cli("parity", program, "--model", other, *asked).json["findings"][0]["layers"]
    assert first <= 2 <= last <= first + 1


def test_the_runners_logits(bundle, tmp_path):
    text = load_tokenizer(bundle).decode(runners_logits(bundle, tmp_path / "logits.raw", PROMPT))
    whole = check_dump(bundle, tmp_path / "logits.raw", prompt=PROMPT, continuation=text)
    assert (whole.findings, whole.coverage.tokens) == ([], 44)
    prompt_alone = check_dump(bundle, tmp_path / "logits.raw", prompt=PROMPT)
    assert (prompt_alone.findings, prompt_alone.coverage.tokens) == ([], 40)
    assert any("4 generated tokens" in note.message for note in prompt_alone.notes)
    assert check_dump(bundle, tmp_path / "logits.raw", prompt=some_ids(40, seed=1)).verdict == "diverged"


def test_the_runners_logits_need_their_prompt(cli, program, bundle, tmp_path):
    runners_logits(bundle, path := tmp_path / "logits.raw", PROMPT)
    asked = ["parity", program, "--model", program.with_name("checkpoint"), "--dump", path]
    assert cli(*asked).refused("holds no ids", "--ids")
    assert cli(*asked, "--ids", some_ids(70)).refused("96 rows")
    assert cli(*asked, "--ids", PROMPT, "--continuation", "a").refused("--temperature 0")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-1000], "cut or damaged"),
        (lambda data: data[:2000], "cut or damaged"),
        (lambda data: b"", "not an ExecuTorch program"),
        (lambda data: data.replace(b"ET12", b"ET13", 1), "format ET13"),
        (lambda data: data.replace(b"QnnBackend", b"XnnBackend"), "'XnnBackend'"),
    ],
)
def test_other_files_are_refused_by_name(cli, program, tmp_path, change, words):
    (path := tmp_path / "model.pte").write_bytes(change(program.read_bytes()))
    assert cli("inspect", path).refused(path, words)


def test_without_the_module_the_error_gives_the_line(cli, program, no_adaptor):
    assert cli("inspect", program).refused(INSTALL)


def test_damage_to_the_program_is_never_a_bug(program, tmp_path):
    data, random, refused = np.fromfile(program, np.uint8), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = data.copy()
        damaged[random.integers(8, 17_900, 20)] = random.choice([0, 1, 127, 128, 255], 20)
        damaged.tofile(tmp_path / "model.pte")
        try:
            read_methods(tmp_path / "model.pte")
        except QnnRunnerError:
            refused += 1
    assert 15 < refused < 150
