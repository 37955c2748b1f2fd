"""python -m benchmarks.aimet_recipe MODEL OUT

A Llama through aimet-onnx at w4a16: SpinQuant as far as it goes, and then SeqMSE. `qnn-runner eval OUT --model MODEL`
scores it. It needs `make .aimet/.ready`, and that folder on PYTHONPATH.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from aimet_onnx import apply_seq_mse

from context_bins.model.checkpoint import find_checkpoint
from tests.interop.spinquant_with_aimet import calibrated, rotated

CHUNK, CONTEXT = 64, 512


def with_slices(bundle):
    """SeqMSE cuts a graph wrongly at a node with several outputs, so each output of a Split becomes a Slice."""
    for path in (graph.source.path for graph in bundle.graphs):
        model, nodes = onnx.shape_inference.infer_shapes(onnx.load(path)), []
        shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
        for node in model.graph.node:
            nodes += slices(node, shapes, model.graph) if node.op_type == "Split" else [node]
        model.graph.CopyFrom(
            onnx.helper.make_graph(nodes, "sliced", model.graph.input, model.graph.output, model.graph.initializer)
        )
        onnx.save(model, path)
    return bundle


def slices(split, shapes, graph):
    axis, start = next((each.i for each in split.attribute if each.name == "axis"), 0), 0
    for output in split.output:
        stop = start + shapes[output][axis].dim_value
        limits = {f"{output}/start": start, f"{output}/stop": stop, f"{output}/axis": axis}
        graph.initializer.extend(onnx.numpy_helper.from_array(np.array([at]), name) for name, at in limits.items())
        yield onnx.helper.make_node("Slice", [split.input[0], *limits], [output], f"{output}/Slice")
        start = stop


def tune(sim, feeds):
    """The head has 8 bits, and gains nothing."""
    head = [node.name for node in sim.model.model.graph.node if "lm_head" in node.name]
    apply_seq_mse(sim, feeds, nodes_to_exclude=head)


checkpoint, out = find_checkpoint(sys.argv[1]).folder, Path(sys.argv[2])
out.mkdir()
with tempfile.TemporaryDirectory() as scratch:
    # `eval` scores a text through the prompt graph, which comes first.
    graph, sim = next(calibrated(with_slices(rotated(checkpoint, Path(scratch), CHUNK, CONTEXT)), tune))
    sim.export(str(out), graph.source.path.stem)
