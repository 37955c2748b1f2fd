"""python -m benchmarks.aimet_recipe MODEL OUT

A Llama through aimet-onnx at w4a16: SpinQuant as far as it goes, and then SeqMSE. `qnn-runner eval OUT --model MODEL`
scores it. It needs `make .aimet/.ready`, and that folder on PYTHONPATH.
"""

import sys
import tempfile
from pathlib import Path

from aimet_onnx import apply_seq_mse

from context_bins.model.checkpoint import find_checkpoint
from tests.interop.spinquant_with_aimet import calibrated, rotated

CHUNK, CONTEXT = 64, 512


def tune(sim, feeds):
    """The head has 8 bits, and gains nothing."""
    head = [node.name for node in sim.model.model.graph.node if "lm_head" in node.name]
    apply_seq_mse(sim, feeds, nodes_to_exclude=head)


checkpoint, out = find_checkpoint(sys.argv[1]).folder, Path(sys.argv[2])
out.mkdir()
with tempfile.TemporaryDirectory() as scratch:
    # `eval` scores a text through the prompt graph, which comes first.
    graph, sim = next(calibrated(rotated(checkpoint, Path(scratch), CHUNK, CONTEXT), tune))
    sim.export(str(out), graph.source.path.stem)
