"""A Llama through aimet-onnx: SpinQuant's R1 and R2, and then its own w4a16 quantizer.

    python -m tests.interop.spinquant_with_aimet CHECKPOINT OUT [CHUNK CONTEXT]

It writes one prompt and one token graph, each with its `.encodings`.
"""

import json
import re
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
from aimet_onnx import QuantizationSimModel, int4, int16
from aimet_onnx.common.hadamard.hadamard_utils import get_hadamard_matrix
from aimet_onnx.spinquant import apply_spinquant

from graph_split import export
from qnn_runner import OrtBackend, Scheduler, open_bundle
from qnn_runner.tokenizer import load_tokenizer, sample_prose
from qnn_runner.trace import Recorder


def has_hadamard(size):
    """AIMET has none for SmolLM2-135M's 576 channels, which therefore gets R2 alone."""
    try:
        get_hadamard_matrix(size)
    except AssertionError:
        return False
    return True


def rotated(checkpoint, scratch, chunk=16, context=64):
    """AIMET rotates a whole model, and is older than RMSNormalization."""
    whole = export(checkpoint, scratch / "whole", shards=1, chunk=chunk, context=context, norm="decomposed")
    (scratch / "rotated").mkdir()
    has_r1 = has_hadamard(json.loads((whole / "config.json").read_text())["hidden_size"])
    for path in whole.glob("*.onnx"):
        model = onnx.load(path)
        for node in model.graph.node:  # AIMET knows the projections by the names that torch.onnx gives them
            node.name = "/" + re.sub(r"\.(?!\d)", "/", node.name).removesuffix("_0")
        with warnings.catch_warnings(action="ignore"):
            apply_spinquant(model, enable_r1=has_r1, enable_r2=True)
        onnx.save(model, scratch / "rotated" / path.name)
    return open_bundle(scratch / "rotated", model=checkpoint)


def quantize(bundle, out):
    out.mkdir(parents=True)
    for graph, sim in calibrated(bundle):
        sim.export(str(out), graph.source.path.stem)


def calibrated(bundle, tune=None):
    """`tune` gets each simulation and its inputs before the ranges are computed."""
    with Recorder(OrtBackend()) as recorder:
        ids = load_tokenizer(bundle).encode(sample_prose())[:1024]
        for start in range(0, len(ids) - 8, bundle.context):
            window = [1, *ids[start : start + bundle.context - 1]]
            list(Scheduler(bundle, recorder).replay(window[:-4], window[-4:]))
    for graph in bundle.graphs:
        calls = [dict(call.inputs) for call in recorder.trace if call.graph is graph]
        feeds = [inputs | {"attention_mask": inputs["attention_mask"].clip(-100)} for inputs in calls]
        sim = QuantizationSimModel(
            onnx.load(graph.source.path),
            param_type=int4,
            activation_type=int16,
            dummy_input=feeds[0],
            providers=["CPUExecutionProvider"],
        )
        sim.qc_quantize_op_dict["lm_head.weight"].set_bitwidth(8)  # as AI Hub has it
        for name, quantizer in sim.qc_quantize_op_dict.items():
            if "norm/" in name:  # HTP has a norm as one operator, with nothing quantized inside it
                quantizer.enabled = False
        if tune:
            tune(sim, feeds)
        sim.compute_encodings(feeds)
        yield graph, sim


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        quantize(rotated(sys.argv[1], Path(name), *map(int, sys.argv[3:])), Path(sys.argv[2]))
