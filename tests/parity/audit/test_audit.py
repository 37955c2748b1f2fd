"""On a tiny model, whose greedy text depends on every token of its prompt. benchmarks/audit.py has a real one."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import transformers

from graph_split import export
from parity import Auditor
from parity.audit.output import find_loop, mended
from parity.audit.scoring import Scores
from parity.audit.suspects import Suspect
from parity.audit.weighing import Weighed, as_finding
from qnn_runner import Chat, OrtBackend, open_bundle
from qnn_runner.templates import FORMATS
from tests.support.graph_faults import adjacent_pairs, edited_copy
from tests.support.models import make_tokenizer, true_greedy

PROMPT = "Tell me about rivers."


@pytest.fixture(scope="module")
def talker(checkpoint):
    """A model that never chooses a stop token by itself."""
    path = checkpoint(seed=3) / "model.safetensors"
    weights = safetensors.torch.load_file(path)
    weights["lm_head.weight"][:5] = 0
    safetensors.torch.save_file(weights, path, {"format": "pt"})
    return path.parent


@pytest.fixture(scope="module")
def auditor(talker):
    return Auditor(talker)


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    return transformers.AutoTokenizer.from_pretrained(checkpoint())


@pytest.fixture(scope="module")
def right(tokenizer):
    return tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True)["input_ids"]


def causes(audit):
    return [(finding.cause, finding.confirmed) for finding in audit.findings]


def test_a_healthy_output_and_what_to_use(auditor, talker, right):
    audit = auditor.audit(PROMPT, [*true_greedy(talker, right, 16), 4])
    assert (audit.verdict, audit.prompt_ids, audit.stop_ids) == ("match", right, [2, 4])
    assert audit.prompt == f"<s><|im_start|>u {PROMPT}<|im_end|><|im_start|>a "
    assert "top choice" in audit.notes[0].message


def test_each_wrong_prompt(auditor, talker, tokenizer, right):
    fed = [
        ("template-missing", tokenizer.encode(PROMPT)),
        ("template-mismatch", tokenizer.encode(FORMATS["vicuna"].prompt(PROMPT))),
        ("tokenizer-mismatch", tokenizer.encode(tokenizer.decode(right), split_special_tokens=True)),
    ]
    for cause, ids in fed:
        assert causes(auditor.audit(PROMPT, [*true_greedy(talker, ids, 24), 2])) == [(cause, True)]


def test_the_wrong_pairing(auditor, talker, tmp_path):
    healthy = export(talker, tmp_path / "a", context=96)
    bundle = open_bundle(edited_copy(healthy, tmp_path / "b", adjacent_pairs(16)), verify=False)
    with OrtBackend() as backend:
        assert causes(auditor.audit(PROMPT, [*Chat(bundle, backend).send(PROMPT, 24).ids, 2])) == [
            ("rope-pairing", True)
        ]


def test_a_missed_stop(auditor, talker, right):
    assert causes(auditor.audit(PROMPT, [*true_greedy(talker, right, 16), 4, 70, 71])) == [("stop-token", True)]


@pytest.mark.parametrize(
    ("printed", "meant"),
    [
        ("\u0120The\u0120sky\u010a", " The sky\n"),
        ("caf\u00c3\u00a9 au lait", "caf\u00e9 au lait"),
        ("The \ufffd\ufffd is blue", "The"),
        ("The \udcff is blue", "The"),
        ("Theskyisbluebecauseairscattersshortwavelengthsoflightthemost", None),
    ],
)
def test_broken_detokenizing(printed, meant):
    text, finding = mended(printed)
    assert (text, finding.cause) == (meant, "tokenizer-mismatch")
    assert mended("caf\u00e9 \u65e5\u672c au lait") == ("caf\u00e9 \u65e5\u672c au lait", None)


def test_loops():
    assert find_loop([9, 8, *[1, 2, 3] * 9]) == (2, 3)
    assert find_loop([*[1, 2, 3] * 9, 4]) is None


def test_files_read_as_meant_and_any_causal_model(cli, tmp_path):
    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, n_positions=256, eos_token_id=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "gpt2")
    make_tokenizer(False).save_pretrained(tmp_path / "gpt2")
    typed = cli("audit", "gpt2", "-p", "a\nb", "--output", "c\nd", "--json").json
    for prompt, output in ((b"\xef\xbb\xbfa\r\nb\r\n", b"c\r\nd"), (b"a\nb", b"\xef\xbb\xbfc\nd\n")):
        (tmp_path / "p").write_bytes(prompt)
        (tmp_path / "o").write_bytes(output)
        assert cli("audit", "gpt2", "--prompt-file", "p", "--output-file", "o", "--json").json == typed
    assert "Stop ids" in cli("audit", "gpt2", "-p", "a", "--output", "").out
    assert cli("audit", "gpt2", "-p", "a").refused("--output")
    assert cli("audit", "gpt2", "-p", "a", "--output-ids", "999").refused("999")


def test_a_models_files_cannot_run_code(cli, checkpoint, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.os.mkdir('ran') }}")
    assert cli("audit", model, "-p", "a", "--output", "b").refused("template")
    (model / "chat_template.jinja").unlink()
    (model / "custom.py").write_text("import os\nos.mkdir('ran')\n")
    remote = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}}
    (model / "config.json").write_text(json.dumps(json.loads((model / "config.json").read_text()) | remote))
    assert cli("audit", model, "-p", "a", "--output", "b").refused("own code is never run")
    assert not (tmp_path / "ran").exists()


def test_parity_notes_what_is_odd_about_given_ids(cli, exported, tokenizer, right):
    def notes(ids):
        report = cli("parity", exported(context=96), "--ids", ids, "-n", 1, "--json").json
        assert report["verdict"] == "match"
        return [note["cause"] for note in report["notes"] if note["cause"] not in (None, "length-limit")]

    assert notes(right) == []
    assert (
        notes([1, *right])
        == notes(tokenizer.encode(tokenizer.decode(right), split_special_tokens=True))
        == ["tokenizer-mismatch"]
    )
    assert notes(tokenizer.encode(PROMPT)) == ["template-missing"]
    assert notes(right[:-3]) == notes(tokenizer.encode(FORMATS["llama2"].prompt(PROMPT))) == ["template-mismatch"]


def test_parity_finds_a_bundle_with_another_template(cli, checkpoint, tmp_path):
    bundle = export(checkpoint(), tmp_path / "b", context=96, template="llama2")
    report = cli("parity", bundle, "-p", "Hi", "-n", 1, "--json").json
    assert (report["verdict"], [each["cause"] for each in report["findings"]]) == ("diverged", ["template-mismatch"])


@pytest.mark.parametrize(("lead", "top", "confirmed"), [(11, 0, False), (25, 0, True), (11, 1, True)])
def test_a_lead_that_quantization_can_give_confirms_nothing(lead, top, confirmed):
    output = list(range(1, 31))
    scores = Scores(np.ones(30), np.ones(31), np.array([*output[:-1], top * 30, 0]), np.zeros(31))
    right = Weighed(Suspect("the correct prompt", [1]), output, scores, -lead)
    theta = Weighed(Suspect("another theta", [1], "rope-theta", is_subtle=True), output, scores, 0)
    assert as_finding(theta, [right, theta]).confirmed == confirmed


@pytest.mark.parametrize(("behind", "tied_with"), [(1, ["rope-pairing"]), (9, None)])
def test_two_causes_that_fit_alike_are_tied(behind, tied_with):
    output = list(range(1, 31))
    scores = Scores(np.ones(30), np.ones(31), np.zeros(31), np.zeros(31))
    leads = {None: 0, "template-missing": 20, "rope-pairing": 20 - behind}
    weighed = [Weighed(Suspect(str(cause), [1], cause), output, scores, lead) for cause, lead in leads.items()]
    found = as_finding(weighed[1], weighed)
    assert (found.values.get("tied_with"), found.confirmed) == (tied_with, not tied_with)
