"""`audit` on SmolLM2-135M-Instruct: 20 prompts for each mistake, and for each kind of healthy output.

Arguments choose among them by name.
"""

import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
import transformers
from torch import nn

from parity import Auditor
from parity.causes.positions.rope_pairing import rotate_adjacent_pairs
from parity.reference.noise import round_weights
from qnn_runner.templates import FORMATS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    *(
        f"What is {thing}? Answer in one sentence."
        for thing in ("gravity", "a volcano", "inflation", "an atom", "jazz")
    ),
    *(f"What is the capital of {land}?" for land in ("France", "Japan", "Peru")),
    *(f"Say in a few words why {fact}." for fact in ("ice floats", "we sleep", "leaves are green")),
    *(f"Name one {thing}." for thing in ("planet", "famous painter", "programming language")),
    "hello",
    "Who wrote Hamlet?",
    "How many legs does a spider have?",
    "Give me one tip for studying.",
    "Is the sun a star?",
    "Thank you for your help!",
]


def generate(model, tokenizer, texts, count, **options):
    """Each answer's ids, up to and with its stop token unless stopping is off."""
    batch = tokenizer(texts, return_tensors="pt", padding=True, padding_side="left")
    rows = model.generate(**batch, max_new_tokens=count, **options)[:, batch.input_ids.shape[1] :].tolist()
    return [row[: row.index(2) + 1] if 2 in row and "eos_token_id" not in options else row for row in rows]


def outputs(model, tokenizer):
    """A name, the expected cause, and what makes the outputs."""
    turns = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    chats = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    answer, sampling = (
        partial(generate, model, tokenizer),
        {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95},
    )

    def past_the_stop():
        return [ids[: ids.index(2) + 12] if 2 in ids[:100] else None for ids in answer(chats, 112, eos_token_id=None)]

    def wrongly_paired():
        with ExitStack() as stack:
            rotate_adjacent_pairs(model, stack)
            return answer(chats, 40)

    yield "no-template", "template-missing", partial(answer, PROMPTS, 40)
    yield "vicuna", "template-mismatch", partial(answer, [FORMATS["vicuna"].prompt(prompt) for prompt in PROMPTS], 40)
    yield "length-cap", "length-limit", lambda: [ids[: len(ids) * 2 // 3] for ids in answer(chats, 100)]
    yield "missed-stop", "stop-token", past_the_stop
    yield "pairing", "rope-pairing", wrongly_paired
    yield "greedy", None, partial(answer, chats, 100)
    yield "sampled", None, partial(answer, chats, 100, **sampling)
    for module in (module for module in model.model.layers.modules() if isinstance(module, nn.Linear)):
        module.weight.data = round_weights(module.weight.data.reshape(-1, 32), 4).reshape(module.weight.shape)
    yield "4-bit-greedy", None, partial(answer, chats, 100)
    yield "4-bit-sampled", None, partial(answer, chats, 100, **sampling)


def is_right(findings, cause, ended):
    """A healthy output that has not ended was cut off by this benchmark, and may be called that or a loop."""
    if cause:
        return bool(findings) and findings[0].cause == cause
    return all(not ended and (each.cause == "length-limit" or "loop" in each.values) for each in findings)


def main():
    tokenizer, auditor = transformers.AutoTokenizer.from_pretrained(MODEL), Auditor(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, cause, answers in outputs(model, tokenizer):
        if name not in (sys.argv[1:] or [name]):
            continue
        torch.manual_seed(0)
        score = Counter()
        for prompt, ids in zip(PROMPTS, answers(), strict=True):
            if ids is not None:
                findings = auditor.audit(prompt, text := tokenizer.decode(ids, skip_special_tokens=True)).findings
                score[right := is_right(findings, cause, ended=ids[-1] == 2)] += 1
                if not right:
                    print(f"  {prompt!r} -> {text[-70:]!r}: {[(f.message, f.confirmed, f.evidence) for f in findings]}")
        print(f"{name}: {score[True]} of {score.total()}", flush=True)


if __name__ == "__main__":
    main()
