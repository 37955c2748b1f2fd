"""Chats of two turns, as an app feeds them."""

import numpy as np
import pytest
import torch
import transformers

from context_bins.model.logits import kl_divergence
from graph_split import export
from parity import check_dump
from parity.causes.registry import all_that_fit
from parity.compare.true_tokenizer import TrueTokenizer
from parity.compare.turns import Transcript, template_marks
from qnn_runner import open_bundle
from qnn_runner.templates import FORMATS
from tests.support.host import App
from tests.support.models import altered_checkpoint, make_tokenizer, true_logits

CHATML = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe kind<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' }}"
)
SYSTEM, END = "<|im_start|>system\nBe kind<|im_end|>\n", "<|im_end|>\n"
USER, ASK = "<|im_start|>user\n", f"{END}<|im_start|>assistant\n"
FIRST, SECOND = f"<s>{SYSTEM}{USER}Hi{ASK}", f"{USER}Why?{ASK}"
HEALTHY = {
    "closed": END + SECOND,
    "by another stop token": f"</s>\n{SECOND}",
    "by both": f"</s>{END}{SECOND}",
    "the same question": f"{END}{USER}Hi{ASK}",
    "an answer that the app begins": f"{END}{SECOND}So",
    "a tool": f"{END}<|im_start|>tool\n7{ASK}",
    "another role": f"{END}<|im_start|>clock\n7{ASK}",
    "a new system prompt": f"{END}<|im_start|>system\nBe brief{END}{SECOND}",
    "two messages": f"{END}{USER}Hm{END}{SECOND}",
}
BROKEN = {
    SECOND: ["not-closed"],
    f"\n{SECOND}": ["not-closed"],
    f"Why?{ASK}": ["not-closed"],
    f"{END}{USER}Why?<|im_start|>assistant\n": ["not-closed"],
    f"<|im_end|>{SECOND}": ["newline"],
    f"{END}<|im_start|>userWhy?{ASK}": ["newline"],
    f"{END}Why?{ASK}": ["no-header"],
    f"{END}{USER}Why?{END}": ["no-header"],
    f"<|im_end|>{END}{SECOND}": ["closed-twice"],
    f"{END}<s>{SECOND}": ["bos-repeated"],
    f"<s>{END}{SECOND}": ["bos-repeated"],
    f"{END}{SYSTEM}{SECOND}": ["system-repeated"],
    f"<s>{SYSTEM}{SECOND}": ["bos-repeated", "not-closed", "system-repeated"],
    f"{END}{FIRST}Well{END}{SECOND}": ["history-repeated"],
}
CODEC = make_tokenizer(ascii_only=False)


@pytest.fixture(scope="module")
def talker(checkpoint, tmp_path_factory):
    """A model that is as sure of itself as a trained one, and never chooses a special token."""

    def head(name, old):
        return old * 5 * (torch.arange(len(old)) >= 5)[:, None] if "lm_head" in name else old

    folder = tmp_path_factory.mktemp("talker")
    model = altered_checkpoint(checkpoint(num_hidden_layers=2), folder / "m", head)
    (model / "chat_template.jinja").write_text(CHATML)
    return export(model, folder / "b", shards=2, chunk=8, context=192), model


@pytest.fixture
def chat(talker, tmp_path):
    def judge(later, singly="", carry=lambda answer: answer[-1:], write=App.write_logits, turns=1):
        """The first answer's last token is fed with the next prompt, unless some text is fed `singly` before that."""
        app = App(*talker)
        answer = app.generate(CODEC.encode(FIRST), 6)
        for _ in range(turns):
            for token in [*answer[-1:], *CODEC.encode(singly)] if singly else []:
                logits = app.step(app.parts("TokenGenerator"), [token])
            if later:
                answer = app.generate([*([] if singly else carry(answer)), *CODEC.encode(later)], 5, resume=True)
            else:
                app.step(app.parts("TokenGenerator"), [logits.argmax()])
        return check_dump(open_bundle(talker[0]), write(app, tmp_path / "dump"))

    return judge


def mistakes(findings):
    return sorted(found.values.get("mistake", found.message) for found in findings)


@pytest.mark.parametrize("later", HEALTHY.values(), ids=HEALTHY)
def test_an_answer_that_is_cut_off_and_then_closed_matches(chat, later):
    report = chat(later)
    assert (report.findings, report.verdict) == ([], "match")
    assert {note.cause for note in report.notes} == {None, "length-limit"}


@pytest.mark.parametrize("later", BROKEN)
def test_each_mistake_between_turns(chat, later):
    report = chat(later)
    assert (report.verdict, mistakes(report.findings)) == ("diverged", BROKEN[later])
    assert all(found.confirmed and found.origin == "prompt" for found in report.findings)


@pytest.mark.parametrize("write", [App.write, App.write_logits])
def test_a_turn_that_is_never_closed_is_told_once_with_its_cost(chat, talker, write):
    report = chat(SECOND, write=write, turns=2)
    [found] = report.findings
    assert found.message.startswith("The turn was not closed: answer 1")
    ids, at = report.prompt_ids + report.generated.ids, len(report.prompt_ids) + 6
    fed = ids[: at + len(CODEC.encode(SECOND)) + 4]
    right, wrong = (true_logits(talker[1], each)[-5:] for each in (fed[:at] + CODEC.encode(END) + fed[at:], fed))
    assert found.values["cost_kl"] == pytest.approx(kl_divergence(right, wrong).mean(), rel=1e-3)


@pytest.mark.parametrize(
    ("singly", "later", "expected"), [(END, SECOND, []), (END + SECOND, "", []), (SECOND, "", ["not-closed"])]
)
def test_marks_that_are_fed_one_at_a_time_are_not_the_samplers(chat, singly, later, expected):
    report = chat(later, singly)
    assert mistakes(report.findings) == expected
    assert "stop-token" not in [note.cause for note in report.notes]


@pytest.mark.parametrize(("odd_token", "is_the_apps"), [("?", False), ("<|im_start|>", True)])
def test_a_model_that_runs_on_may_get_the_marks_wrong_by_itself(odd_token, is_the_apps):
    tokenizer = TrueTokenizer(CODEC, CHATML, tuple(CODEC.encode("</s><|im_end|>")))
    prompt, later = CODEC.encode(FIRST), CODEC.encode(f"So<|im_end|>{SECOND}")
    is_batched = [True] * len(prompt) + [False] * len(later)
    is_unlikely = [False] * len(prompt) + [odd_token in piece for piece in tokenizer.pieces(later)]
    turn = Transcript(tokenizer, template_marks(tokenizer), prompt + later, is_batched, is_unlikely).turns[0]
    [explanation] = all_that_fit(turn)
    assert turn.shows_the_apps_hand(explanation.values["tokens"][0]) == is_the_apps


def test_a_prompt_that_is_fed_token_by_token_is_not_shown_as_the_answer(talker, tmp_path):
    app, prompt, answer = App(*talker), CODEC.encode(FIRST), []
    app.generate(prompt, 1)
    app.calls, app.length = [], 0
    app.cache.clear()
    for token in prompt:
        logits = app.step(app.parts("TokenGenerator"), [token])
    for _ in range(4):
        answer.append(int(logits.argmax()))
        logits = app.step(app.parts("TokenGenerator"), answer[-1:])
    report = check_dump(open_bundle(talker[0]), app.write(tmp_path / "dump"))
    assert (report.verdict, report.prompt_ids) == ("match", prompt)
    assert report.generated.ids == report.reference.ids == answer


def test_a_bare_second_message_is_a_note(chat):
    assert "template-missing" in [note.cause for note in chat("Why not?", "<|im_end|>").notes]


def test_the_last_token_of_an_answer_is_judged(chat, talker):
    def least_likely(answer):
        return [true_logits(talker[1], CODEC.encode(FIRST) + answer[:-1])[-1].argmin()]

    assert [found.cause for found in chat(END + SECOND, carry=least_likely).findings] == ["sampler"]


@pytest.mark.parametrize(("choose", "verdict"), [(np.argmax, "match"), (np.argmin, "diverged")])
def test_the_dumps_last_token_is_judged_without_logits_of_its_own(talker, tmp_path, choose, verdict):
    app = App(*talker)
    app.generate(CODEC.encode(FIRST), 12)
    dump, last = app.write_logits(tmp_path / "dump"), app.calls[-1].step
    np.int32([choose(np.fromfile(dump / f"{last}.logits", np.float32))]).tofile(dump / f"{last + 1}.ids")
    assert check_dump(open_bundle(talker[0]), dump).verdict == verdict


def test_a_last_token_that_was_never_fed_is_named(chat):
    dropped = []
    report = chat(END + SECOND, carry=lambda answer: dropped.append(answer[-1]) or [])
    [note] = [note for note in report.notes if note.cause == "length-limit"]
    assert (report.verdict, note.values) == ("match", {"turn": 1, "next_id": dropped[0]})


def test_an_app_that_empties_its_cache_is_not_confirmed_to_repeat_itself(talker, tmp_path):
    app = App(*talker)
    answer = app.generate(CODEC.encode(FIRST), 4)
    app.generate([*CODEC.encode(FIRST), *answer, *CODEC.encode(END + SECOND)], 4)
    assert check_dump(open_bundle(talker[0]), app.write(tmp_path / "whole")).verdict == "match"
    report = check_dump(open_bundle(talker[0]), app.write_logits(tmp_path / "logits"))
    assert not any(found.confirmed for found in report.findings if found.origin == "prompt")


THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content.split('</think>')[-1] + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n<think>\\n' }}"
)
TEMPLATES = {name: each.jinja for name, each in FORMATS.items()} | {"thinking": THINKING}


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_family_of_templates(name):
    codec = make_tokenizer(ascii_only=False)
    ends = ["<|eot_id|>", "<|end|>", "<end_of_turn>"]
    headers = ["<|start_header_id|>", "<|end_header_id|>", "<|user|>", "<|assistant|>", "<start_of_turn>"]
    codec.add_tokens([transformers.AddedToken(each, special=True) for each in (*ends, *headers)])
    tokenizer = TrueTokenizer(codec, TEMPLATES[name], tuple(codec.convert_tokens_to_ids(["</s>", "<|im_end|>", *ends])))

    def judged(*texts):
        """Prompts and answers in turn."""
        parts = [*map(tokenizer.encode, (*texts, "So it is"))]
        is_batched = [index % 2 == 0 for index, part in enumerate(parts) for _ in part]
        ids = [token for part in parts for token in part]
        transcript = Transcript(tokenizer, template_marks(tokenizer), ids, is_batched, [False] * len(ids))
        assert transcript.turns
        return mistakes(found for turn in transcript.turns for found in all_that_fit(turn))

    first = tokenizer.text("Hi")
    rewritten = tokenizer.chat_text([("user", "Hi"), ("assistant", "Hm</think>Well"), ("user", "Why?")])
    later = rewritten.partition("Well")[2]
    assert judged(rewritten) == judged(first, "Hm</think>Well", later) == []
    stop = next((each for each in ("</s>", "<|im_end|>", "### End", *ends) if later.lstrip().startswith(each)), "")
    assert judged(first, "Well", later.replace(stop, "", 1)) == (["not-closed"] if stop else [])
