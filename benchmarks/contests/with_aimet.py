"""A model through aimet-onnx's w4a16 quantizer: OUT gets its files with `.encodings`, and OUT-qdq its own QDQ graphs.

It needs `make .aimet/.ready`, and that folder on PYTHONPATH.
"""

import sys
import tempfile
from pathlib import Path

import onnx

from graph_split import export
from qnn_runner import open_bundle
from tests.interop.spinquant_with_aimet import calibrated

checkpoint, out, chunk, context = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
with tempfile.TemporaryDirectory() as scratch:
    whole = export(checkpoint, Path(scratch) / "whole", shards=1, chunk=chunk, context=context)
    for_the_app = out.with_name(f"{out.name}-qdq")
    for folder in (out, for_the_app):
        folder.mkdir()
    for graph, sim in calibrated(open_bundle(whole)):
        sim.export(str(out), graph.source.path.stem)
        onnx.save(sim.to_onnx_qdq(), for_the_app / graph.source.path.name)
