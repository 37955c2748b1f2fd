"""The file that GenieX's `save_kv_cache` writes with QAIRT: two counts, perhaps the ids, and the raw cache inputs."""

from pathlib import Path

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.descriptions import as_it_says_itself
from context_bins.contract.graphs import SLIDING, CachePort, Graph
from context_bins.contract.tensors import Array, plain_name
from context_bins.findings import QnnRunnerError
from context_bins.system.binary_file import BinaryFile
from qnn_runner.states.saved import SavedState

_FIX = "Save it again with `save_kv_cache`, and give the bundle that GenieX ran."


def read_cache(path: Path, bundle: Bundle) -> SavedState:
    """It has the inputs of every prompt graph, by shard and then by context. Only one context's are in use."""
    pipelines = sorted((*bundle.pipelines, *bundle.unchosen), key=lambda each: (each.context, each.width))
    prompts = list({pipeline.context: pipeline for pipeline in pipelines}.values())
    graphs = [graph for shard in zip(*(each.graphs for each in prompts), strict=True) for graph in shard]
    file = BinaryFile(path, "a cache of GenieX", _FIX)
    size = sum(port.past.nbytes for graph in graphs for port in graph.cache if port.past)
    tokens, context_index, history = _head(file, size)
    if context_index >= len(prompts) or not 0 < tokens <= prompts[context_index].graphs[-1].slots:
        raise file.damaged(f"it states {tokens} tokens in context number {context_index}, which the graphs do not hold")
    rows: dict[tuple[str, int], dict[int, Array]] = {}  # by kind and layer, and by first head
    for graph in graphs:
        for port in _in_the_binarys_order(graph):
            spec = port.past or port.new
            stored = file.array(spec.dtype, spec.size).reshape(spec.shape)
            if graph.context == prompts[context_index].context:
                rows.setdefault((port.kind, port.layer), {})[port.heads.start] = port.to_rows(stored)[:, :tokens]
    keys, values = (_stacked(rows, kind, bundle) for kind in ("key", "value"))
    return SavedState(path, history if len(history) >= tokens else history[:0], keys, values)


def _head(file: BinaryFile, cache_size: int) -> tuple[int, int, Array]:
    """Later releases put the ids, after their count, before the cache."""
    has_ids = file.size - cache_size - 24 == 4 * file.at(16).number("Q") if file.size >= 24 else False
    if not has_ids and file.size != 16 + cache_size:
        raise QnnRunnerError(
            f"{file.path} is no state that is read for this bundle. It has {file.size} bytes, and a cache of GenieX "
            f"would have {16 + cache_size}, and any ids. If it is one, it is cut or of another bundle. {_FIX}"
        )
    tokens, context_index = file.at(0).numbers("QQ")
    return tokens, context_index, file.array("<i4", file.number("Q") if has_ids else 0)


def _in_the_binarys_order(graph: Graph) -> list[CachePort]:
    """Only the file itself is sure to know that. Another description may list them otherwise."""
    if graph.binary is None:
        raise QnnRunnerError(
            "A cache of GenieX is in the order of the binaries' inputs. Give the binaries that it ran."
        )
    own = [each for each in as_it_says_itself(graph.binary.path) if each.binary]
    inputs = next((each.inputs for each in own if each.binary.graph_name == graph.binary.graph_name), graph.inputs)  # type: ignore[union-attr]
    ports = {plain_name(port.past.name): port for port in graph.cache if port.past}
    return [ports[name] for name in (plain_name(spec.name) for spec in inputs) if name in ports]


def _stacked(rows: dict[tuple[str, int], dict[int, Array]], kind: str, bundle: Bundle) -> Array:
    by_layer = [heads for (of_kind, _), heads in sorted(rows.items()) if of_kind == kind]
    layers = [np.concatenate([part for _, part in sorted(heads.items())]) for heads in by_layer]
    is_whole = len(layers) == bundle.graphs[-1].layers.stop and SLIDING not in bundle.group_names
    if not is_whole or len({(each.shape, each.dtype) for each in layers}) > 1:
        raise QnnRunnerError(
            f"The layers of {bundle.folder} have caches of several kinds, and GenieX's are not read for that. Give "
            "its logits to --dump."
        )
    return np.stack(layers)
