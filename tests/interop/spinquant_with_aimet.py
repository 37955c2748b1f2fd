"""A tiny Llama through aimet-onnx: SpinQuant's R1 and R2, and then its own w4a16 quantizer.

    python -m tests.interop.spinquant_with_aimet CHECKPOINT OUT

It writes one prompt and one token graph, each with its `.encodings`.
"""

import re
import sys
import tempfile
import warnings
from pathlib import Path

import onnx
from aimet_onnx import QuantizationSimModel, int4, int16
from aimet_onnx.spinquant import apply_spinquant

from graph_split import export
from qnn_runner import OrtBackend, Scheduler, open_bundle
from qnn_runner.trace import Recorder
from tests.support.models import some_ids


def rotated(checkpoint, scratch):
    """AIMET rotates a whole model, and is older than RMSNormalization."""
    whole = export(checkpoint, scratch / "whole", shards=1, chunk=16, context=64, norm="decomposed")
    (scratch / "rotated").mkdir()
    for path in whole.glob("*.onnx"):
        model = onnx.load(path)
        for node in model.graph.node:  # AIMET knows the projections by the names that torch.onnx gives them
            node.name = "/" + re.sub(r"\.(?!\d)", "/", node.name).removesuffix("_0")
        with warnings.catch_warnings(action="ignore"):
            apply_spinquant(model, enable_r1=True, enable_r2=True)
        onnx.save(model, scratch / "rotated" / path.name)
    return open_bundle(scratch / "rotated", model=checkpoint)


def quantize(bundle, out):
    with Recorder(OrtBackend()) as recorder:
        for seed in range(12):
            ids = some_ids(48, seed)
            list(Scheduler(bundle, recorder).replay(ids[:30], ids[30:]))
    out.mkdir(parents=True)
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
        sim.compute_encodings(feeds)
        sim.export(str(out), graph.source.path.stem)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        quantize(rotated(Path(sys.argv[1]), Path(name)), Path(sys.argv[2]))
