"""A residual stream whose step rounds away what the layers add to it, as far as the encodings alone show that."""

from collections.abc import Iterator, Sequence

from context_bins.contract.graphs import Graph, Source
from context_bins.findings import Finding
from context_bins.graph_files.onnx_files import load_to_read
from context_bins.graph_files.qdq import DEQUANTIZE, quantizers

# An addend's usual values are some hundred times below its range, so with fewer steps than this they are lost.
_FEWEST_STEPS = 100


def coarse_sums(graphs: Sequence[Graph]) -> Iterator[Finding]:
    """One note, for the worst."""
    quantized = {graph.shard: graph for graph in graphs if graph.source and graph.source.arithmetic.activation_bits}
    sums = [(*each, graph) for graph in quantized.values() if graph.source for each in _sums(graph.source)]
    if coarse := [each for each in sums if each[0] < _FEWEST_STEPS]:
        steps, tensor, step, graph = min(coarse, key=lambda each: each[0])
        yield Finding(
            f"`{tensor}` has a step of {step:.3g}, and all that is added to make it spans only {steps:.0f} such steps "
            f"({len(coarse)} such sum(s)). A few huge values may have set its range, and the rest is rounded away.",
            "quantization",
            "resolution",
            graph=graph.kind,
            shard=graph.shard,
            tensor=tensor,
            fix="`parity` measures what that costs, and `fix` leaves such tensors in fp16.",
        )


def _sums(source: Source) -> Iterator[tuple[float, str, float]]:
    """For each sum of a product's result and the stream: how many of its steps the smaller one spans, and its step."""
    model = load_to_read(source)
    found = [*quantizers(model, source.path.parent)]
    of_tensor, of_codes = {each.tensor: each for each in found}, {each.codes: each for each in found}
    read = {node.output[0]: of_codes.get(node.input[0]) for node in model.graph.node if node.op_type == DEQUANTIZE}
    for node in model.graph.node:
        if node.op_type == "Add" and (result := of_tensor.get(node.output[0])):
            for addend in filter(None, map(read.get, node.input)):
                yield (addend.high - addend.low) / result.scale, result.tensor, result.scale
