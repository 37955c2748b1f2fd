import shutil

import numpy as np
import pytest
import transformers

from qnn_runner import Chat, OrtBackend, QnnRunnerError, Sampler, open_bundle
from qnn_runner.tokenizer import render_template
from tests.support.models import true_greedy


@pytest.fixture
def chat(exported):
    with OrtBackend() as backend:
        yield Chat(open_bundle(exported(context=96)), backend)


def scripted(ids):
    tokens = iter(ids)
    return lambda _: next(tokens)


def test_two_turns_have_transformers_ids_and_answers(chat, checkpoint):
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(checkpoint()), []
    for text in ("Hello", "And now?"):
        messages.append({"role": "user", "content": text})
        reply = chat.send(text, 5)
        assert reply.prompt_ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert reply.ids == true_greedy(checkpoint(), reply.prompt_ids, len(reply.ids))
        messages.append({"role": "assistant", "content": reply.text})


def test_streaming_never_splits_a_character(chat):
    text, pieces = "né 日本 🙂!", []
    ids = chat.tokenizer.encode(text)
    reply = chat.send("x", len(ids), sample=scripted(ids), on_text=pieces.append)
    assert pieces == list(text)
    assert reply.text == text


def test_the_templates_end_of_turn_stops_too(chat):
    reply = chat.send("x", 9, sample=scripted([*chat.tokenizer.encode("a"), 4, 70]))
    assert (reply.text, reply.stop, chat.stop_ids) == ("a", "eos", {2, 4})


def test_sampling_is_seeded_and_follows_the_distribution():
    def draws(**options):
        sample = Sampler(**options)
        return [sample(np.log([0.1, 0.6, 0.3])) for _ in range(2000)]

    assert draws(seed=1) == draws(seed=1) != draws(seed=2)
    np.testing.assert_allclose(np.bincount(draws()) / 2000, [0.1, 0.6, 0.3], atol=0.03)
    assert set(draws(top_k=2)) == set(draws(top_p=0.8)) == {1, 2}
    assert set(draws(temperature=0)) == {1}


def test_a_template_cannot_run_code():
    with pytest.raises(QnnRunnerError, match="unsafe"):
        render_template("{{ messages.__class__.__mro__[1].__subclasses__() }}", [], {})


def test_a_prompt_file_reads_like_typed_text(cli, exported, tmp_path):
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    from_file = cli("run", exported(), "--prompt-file", "prompt.txt", "-n", 2, "--json").json
    assert from_file == cli("run", exported(), "-p", "a\nb", "-n", 2, "--json").json
    assert set(from_file) >= {"prompt_ids", "ids", "text", "stop"}


def test_text_needs_a_tokenizer(cli, exported, tmp_path):
    bundle = shutil.copytree(exported(), tmp_path / "bundle")
    (bundle / "tokenizer.json").unlink()
    assert cli("run", bundle, "-p", "hi").refused("tokenizer.json", "missing")


def test_dollys_format_and_end_marker(exported):
    with OrtBackend() as backend:
        chat, pieces = Chat(open_bundle(exported(context=256), template="dolly"), backend), []
        reply = chat.send(
            "Hi", 30, sample=scripted(chat.tokenizer.encode("No #1.\n\n### End\nmore")), on_text=pieces.append
        )
    assert chat.tokenizer.decode(reply.prompt_ids).endswith("the request.\n\n### Instruction:\nHi\n\n### Response:\n")
    assert (reply.text, "".join(pieces), reply.stop) == ("No #1.\n\n", "No #1.\n\n", "eos")
