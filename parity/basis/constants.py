"""Reading weights out of an ONNX graph."""

from functools import partial

import numpy as np

from context_bins.contract.graphs import Source
from context_bins.contract.tensors import Array
from context_bins.graph_files.onnx_files import keep_only
from qnn_runner.backends.ort import cpu_session


def constant_values(source: Source, names: list[str]) -> dict[str, Array]:
    """Tensors that depend on no input, computed as the graph would."""
    if not names:
        return {}
    results = cpu_session(source.edited(partial(keep_only, (), names)), as_written=True).run(names, {})
    return {name: values.astype(np.float32) for name, values in zip(names, results, strict=True)}
