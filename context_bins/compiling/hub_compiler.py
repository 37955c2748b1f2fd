"""`compile --via hub`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.manifest import GraphEntry
from context_bins.bundles.socs import find_soc
from context_bins.compiling.binaries import graph_name
from context_bins.compiling.compiler import binary_files, finish_bundle, source_files
from context_bins.compiling.hub import Confirm, Hub
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import TensorSpec, checked_encoding, plain_name
from context_bins.findings import QnnRunnerError
from context_bins.system.output import staged


def compile_on_hub(
    bundle: Bundle, out: str | Path, device: str, confirm: Confirm, *, share_weights: bool = False
) -> Path:
    """Compile and link on AI Hub for one of its devices. `confirm` is asked before anything is uploaded."""
    source_files(bundle)
    hub = Hub(confirm)
    target, files = hub.device(device), binary_files(bundle, share_weights)
    groups = [{graph_name(graph, bundle.shards): graph for graph in graphs} for graphs in files.values()]
    with staged(Path(out), "compile", [bundle.folder]) as stage:
        entries = []
        for file, group, job in zip(files, groups, hub.compile(groups, target), strict=True):
            specs = hub.specs(hub.download(job, stage / file))
            entries += sorted(
                (described(graph, name, file, specs) for name, graph in group.items()),
                key=lambda each: _order(each, specs),
            )
        chips = (
            find_soc(attribute.removeprefix("chipset:")) for attribute in target.attributes if "chipset:" in attribute
        )
        finish_bundle(bundle, stage, entries, next(filter(None, chips), None), None, share_weights)
    return Path(out)


def _order(entry: GraphEntry, specs: tuple[Any, Any]) -> int:
    return list(specs[0]).index(entry.name) if entry.name in specs[0] else 0


def described(graph: Graph, name: str, file: str, specs: tuple[Any, Any]) -> GraphEntry:
    """One graph of a linked binary, as AI Hub describes it."""
    key = next((key for key in specs[0] if key is None or key.startswith(name)), "")
    if key not in specs[0] or key not in specs[1]:
        raise QnnRunnerError(f"AI Hub does not describe the graph {name} of {file}. Run again, or use --via local.")
    inputs, outputs = (tuple(_spec(each, Path(file)) for each in side[key]) for side in specs)
    aliases = {
        theirs: ours
        for ours, theirs in paired(graph.outputs, [spec.name for spec in outputs]).items()
        if theirs != ours
    }
    return GraphEntry(shard=graph.shard, file=file, name=key or name, inputs=inputs, outputs=outputs, aliases=aliases)


def _spec(spec: Any, path: Path) -> TensorSpec:
    # Whether zero_point has QNN's sign or ONNX's is not documented. For unsigned codes only one can be meant.
    zero = int(abs(spec.zero_point or 0) if spec.dtype.startswith("u") else spec.zero_point or 0)
    encoding = checked_encoding(spec.scale, zero, spec.name, path) if spec.scale else None
    return TensorSpec(spec.name, tuple(spec.shape), spec.dtype, encoding)


def paired(specs: Sequence[TensorSpec], names: Sequence[str]) -> Mapping[str, str]:
    """Our name for each output -> AI Hub's: the same, cleaned, or `output_N` by position. Empty if none of those."""
    by_plain_name = {plain_name(name): name for name in names}
    if all(plain_name(spec.name) in by_plain_name for spec in specs):
        return {spec.name: by_plain_name[plain_name(spec.name)] for spec in specs}
    numbered = {spec.name: f"output_{index}" for index, spec in enumerate(specs)}
    return numbered if set(numbered.values()) == set(names) else {}
