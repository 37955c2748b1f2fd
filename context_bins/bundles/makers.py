"""Which tool quantized a bundle, so that advice can be in that tool's terms."""

from typing import Literal

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genai import GENAI_CONFIG
from context_bins.bundles.manifest import MANIFEST, read_manifest

Maker = Literal["qnn-runner", "aimet", "olive", "genai", "onnxruntime", "unknown"]


def maker_of(bundle: Bundle) -> Maker:
    sources = [graph.source for graph in bundle.graphs if graph.source]
    operators = {name for source in sources for name in source.operators}
    if any(source.encodings for source in sources):
        return "aimet"
    if (bundle.folder / GENAI_CONFIG).exists():
        return "olive" if bundle.shards > 1 else "genai"
    if operators & {"MatMulNBits", "MatMulInteger", "MatMulBnb4"}:
        return "onnxruntime"
    is_ours = (bundle.folder / MANIFEST).exists() and read_manifest(bundle.folder, "nothing").precision
    return "qnn-runner" if is_ours else "unknown"
