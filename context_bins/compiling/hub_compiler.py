"""`compile --via hub`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.manifest import GraphEntry
from context_bins.bundles.socs import Soc, find_soc, require_soc
from context_bins.compiling.binaries import graph_name
from context_bins.compiling.compiler import binary_files, finish_bundle, source_files
from context_bins.compiling.hub import Confirm, Hub, Specs
from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import TensorSpec, checked_encoding, plain_name
from context_bins.findings import QnnRunnerError
from context_bins.runtimes.sdk import sdk_folder, sdk_version
from context_bins.system.output import staged
from context_bins.system.progress import log


def compile_on_hub(
    bundle: Bundle,
    out: str | Path,
    device: str,
    confirm: Confirm,
    *,
    share_weights: bool = False,
    options: Sequence[str] = (),
) -> Path:
    """Compile and link on AI Hub for one of its devices. `confirm` is asked before anything is uploaded.

    `options` are added to its jobs. If the user's SDK is known, the binaries are made with that release.
    """
    source_files(bundle)
    hub, sdk = Hub(confirm, options), sdk_folder(bundle.options.sdk)
    target, files = hub.device(device), binary_files(bundle, share_weights)
    groups = [{graph_name(graph, bundle.shards): graph for graph in graphs} for graphs in files.values()]
    with staged(Path(out), "compile", bundle.input_folders) as stage:
        entries, version = list[GraphEntry](), None
        linkings = hub.compile(groups, target, sdk_version(sdk) if sdk else None)
        for file, group, linking in zip(files, groups, linkings, strict=True):
            model = hub.download(linking.job, stage / file)
            specs, version = hub.linked_specs(linking, model), hub.version(model)
            of_the_file = [described(graph, name, file, specs) for name, graph in group.items()]
            entries += sorted(
                of_the_file, key=lambda entry: list(specs).index(entry.name) if entry.name in specs else 0
            )
        finish_bundle(bundle, stage, entries, _chip_of(target), version, share_weights)
    return Path(out)


def _chip_of(device: Any) -> Soc | None:
    attributes = [each.partition(":")[::2] for each in device.attributes]
    stated = dict(attributes)
    if re.fullmatch(r"\d+:v\d\d", numbers := f"{stated.get('soc-model')}:{stated.get('hexagon')}"):
        return require_soc(numbers)
    chip = next(filter(None, (find_soc(value) for key, value in attributes if key == "chipset")), None)
    if chip is None:
        log.info("No Genie config is written: AI Hub does not say which chip %s has.", device.name)
    return chip


def described(graph: Graph, name: str, file: str, specs: Specs) -> GraphEntry:
    """One graph of a linked binary, as AI Hub describes it."""
    key = next((key for key in specs if key is None or key.startswith(name)), "")
    if key not in specs:
        raise QnnRunnerError(f"AI Hub does not describe the graph {name} of {file}. Use --via local.")
    inputs, outputs = (tuple(_spec(each, Path(file)) for each in side) for side in specs[key])
    theirs = paired(graph.outputs, [spec.name for spec in outputs])
    aliases = {renamed: ours for ours, renamed in theirs.items() if renamed != ours}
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
