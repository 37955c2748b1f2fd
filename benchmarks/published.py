"""python -m benchmarks.published MODEL FOLDER [VARIANT ...]

A model in each form in which people publish it, made by their own tools: healthy, with a transposed matrix, and cut by
`split`. FOLDER keeps the exports. It needs `make .exporters/olive/.ready .exporters/optimum/.ready`.
"""

import json
import math
import sys
import tempfile
import time
from pathlib import Path

import transformers

from context_bins import QnnRunnerError
from context_bins.model.checkpoint import find_checkpoint
from graph_split import split
from parity import check_run
from qnn_runner import HtpBackend, OrtBackend, open_bundle
from qnn_runner.tokenizer import sample_prose
from tests.support import published
from tests.support.exporters import by_genai, by_olive, by_optimum
from tests.support.models import altered_checkpoint

GENAI = {
    "genai-fp32": ["fp32"],
    "genai-fp16": ["fp16"],
    "genai-int4": ["int4"],
    "genai-int4-table": ["int4", "op_types_to_quantize=MatMul/Gather", "shared_embeddings=false"],
}
OLIVE = {"olive-static": "static", "olive-composed": "composed"}
PROMPT, CHUNK, CONTEXT = "Why is the sky blue?", 32, 128


def main(model, folder, *variants):
    checkpoint, folder = find_checkpoint(model), Path(folder)
    folder.mkdir(exist_ok=True)
    layer = checkpoint.config.num_hidden_layers // 3
    damaged = _once(folder / "damaged", lambda out: _with_a_transposed_matrix(checkpoint.folder, out, layer))
    print(f"| Variant | Healthy | KL | Layer {layer}'s attention output transposed | `split` | Seconds |")
    for variant in variants or [*published.VARIANTS, *GENAI, *OLIVE]:
        start, whole = time.monotonic(), _made(variant, checkpoint.folder, folder / "healthy")
        healthy = _checked(whole, checkpoint.folder)
        broken = _checked(_made(variant, damaged, folder / "broken"), checkpoint.folder)
        cells = [variant, _in_words(healthy), f"{healthy.logits.kl:.2g}", _in_words(broken)]
        cells += [_when_split(whole, checkpoint.folder), f"{time.monotonic() - start:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def _with_a_transposed_matrix(checkpoint, out, layer):
    names = [f"layers.{layer}.{module}.weight" for module in ("self_attn.o_proj", "attention.dense")]
    altered_checkpoint(checkpoint, out, lambda name, old: old.T if name.endswith(tuple(names)) else old)


def _once(path, make):
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        make(path)
    return path


def _made(variant, checkpoint, folder):
    """The file or folder that a user would point at."""
    if variant in GENAI:
        return _once(folder / variant, lambda out: by_genai(checkpoint, out, *GENAI[variant])) / "model.onnx"
    if variant in OLIVE:
        whole = _made("genai-int4-table", checkpoint, folder).parent
        stages = _once(folder / "olive", lambda out: by_olive(whole, out, CHUNK, _calibration(checkpoint)))
        return stages / OLIVE[variant]
    exported = _once(folder / "optimum", lambda out: by_optimum(checkpoint, out))
    repository = _once(folder / variant, lambda out: published.as_a_repository(exported, out, [variant]))
    return next(repository.glob("onnx/*.onnx"))


def _calibration(checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    paragraphs = [text for text in sample_prose().splitlines() if text][:8]
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": text}] for text in paragraphs[:4]]
        paragraphs += tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    return [tokenizer.encode(text) for text in paragraphs]


def _checked(path, checkpoint):
    """With no limit on the KL, so that a finding is a fault."""
    bundle = open_bundle(path, model=checkpoint, context=CONTEXT)
    with HtpBackend() if bundle.graphs[0].binary else OrtBackend() as backend:
        return check_run(bundle, backend, PROMPT, 3, max_kl=math.inf, repairs=False)


def _when_split(path, checkpoint):
    with tempfile.TemporaryDirectory() as scratch:
        try:
            parts = split(path, Path(scratch) / "parts", 2, model=checkpoint)
        except QnnRunnerError as refusal:
            return f"refused: {refusal}"
        return _in_words(_checked(parts, checkpoint))


def _in_words(report):
    places = [json.dumps([each.cause, each.confirmed, each.module or each.layers]) for each in report.findings]
    return " ".join([report.verdict, *places, *(gap.message for gap in report.table.gaps)])


main(*sys.argv[1:])
