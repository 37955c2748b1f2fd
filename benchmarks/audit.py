"""`audit` on SmolLM2-135M-Instruct: 20 prompts for each mistake, and for each kind of healthy output."""

from collections import Counter
from contextlib import ExitStack

import torch
import transformers
from torch import nn

from parity import Auditor
from parity.causes.rope_pairing import rotate_adjacent_pairs
from parity.noise import round_weights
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
    """The expected cause, and the outputs. Healthy ones that never end are left out, since those are cut off."""
    chats = [
        tokenizer.apply_chat_template([{"role": "user", "content": p}], add_generation_prompt=True, tokenize=False)
        for p in PROMPTS
    ]
    yield "healthy, greedy", None, (greedy := generate(model, tokenizer, chats, 100))
    yield "no template", "template-missing", generate(model, tokenizer, PROMPTS, 40)
    yield (
        "Vicuna's template",
        "template-mismatch",
        generate(model, tokenizer, [FORMATS["vicuna"].prompt(p) for p in PROMPTS], 40),
    )
    yield "a length cap", "length-limit", [ids[: len(ids) * 2 // 3] for ids in greedy]
    endless = generate(model, tokenizer, chats, 112, eos_token_id=None)
    yield "a missed stop", "stop-token", [ids[: ids.index(2) + 12] if 2 in ids[:100] else None for ids in endless]
    with ExitStack() as stack:
        rotate_adjacent_pairs(model, stack)
        paired = generate(model, tokenizer, chats, 40)
    yield "the wrong pairing", "rope-pairing", paired
    sampling = {"do_sample": True, "temperature": 0.8, "top_k": 40, "top_p": 0.95}
    yield "healthy, sampled", None, generate(model, tokenizer, chats, 100, **sampling)
    for module in (module for module in model.model.layers.modules() if isinstance(module, nn.Linear)):
        module.weight.data = round_weights(module.weight.data.reshape(-1, 32), 4).reshape(module.weight.shape)
    yield "healthy, 4-bit blocks, greedy", None, generate(model, tokenizer, chats, 100)
    yield "healthy, 4-bit blocks, sampled", None, generate(model, tokenizer, chats, 100, **sampling)


def main():
    torch.manual_seed(0)
    tokenizer, auditor = transformers.AutoTokenizer.from_pretrained(MODEL), Auditor(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for name, cause, answers in outputs(model, tokenizer):
        score = Counter()
        for prompt, ids in zip(PROMPTS, answers, strict=True):
            if ids is not None and (cause or ids[-1] == 2):
                findings = auditor.audit(prompt, text := tokenizer.decode(ids, skip_special_tokens=True)).findings
                score[is_right := [each.cause for each in findings[:1]] == [cause] * bool(cause)] += 1
                if not is_right:
                    print(f"  {prompt!r} -> {text[-70:]!r}: {[(f.message, f.confirmed, f.evidence) for f in findings]}")
        print(f"{name}: {score[True]} of {score.total()}", flush=True)


if __name__ == "__main__":
    main()
