"""Opening a reference that can be trusted: one that reproduces its model, and has the shards' shape."""

import json
from functools import lru_cache

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import GLOBAL, SLIDING, Graph
from context_bins.decoder.skeleton import build_skeleton, config_of, refusing
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.config import transformers_config
from context_bins.system.files import read_json
from parity.reference.devices import torch_device
from parity.reference.model import Anatomy, BundleTraits, Reference
from parity.reference.self_check import check_against_forward


def open_reference(bundle: Bundle, device: str = "cpu") -> Reference:
    bundle.require_tables()
    for graph in (graph for graph in bundle.graphs if not graph.knows_its_layers):
        raise QnnRunnerError(
            f"Nothing says which layers shard {graph.shard} holds, since some have no cache of their own. Name its "
            f"last layer L with --rename {graph.exit.name}=layers_L."
        )
    cuts = [graph.layers[-1] for graph in bundle.pipelines[0].graphs if graph.layers and graph.exit_is_a_sum]
    traits = BundleTraits(bundle.context, SLIDING in bundle.group_names, bundle.tables, cuts, bundle.images)
    reference = load_reference(bundle.checkpoint(), traits, device)
    for what, (have, wanted) in _sizes(bundle, reference).items():
        if have != wanted:
            raise QnnRunnerError(
                f"The shards have {have} {what} and {reference.checkpoint.ref.name} has {wanted}. "
                "Give the model that they were made from with --model, and check that no shard is missing."
            )
    return reference


def load_reference(checkpoint: Checkpoint, traits: BundleTraits, device: str = "cpu") -> Reference:
    on_device, config = torch_device(device), config_of(checkpoint)
    with refusing(
        config, "as a reference", "Check --model and its config.json. `audit` and `diff` work with any model."
    ):
        keys = read_json(checkpoint.folder / "config.json", dict[str, object])
        anatomy = _check_once(checkpoint.folder.as_posix(), json.dumps(keys), traits.context)
        return Reference(checkpoint, build_skeleton(config), traits, on_device, anatomy)


@lru_cache
def _check_once(_: str, config_text: str, context: int) -> Anatomy:
    return check_against_forward(transformers_config(json.loads(config_text)), context)


def _sizes(bundle: Bundle, reference: Reference) -> dict[str, tuple[object, object]]:
    """Each size that the shards show, beside the model's."""
    graphs = bundle.pipelines[0].graphs
    owners = {port.layer for graph in graphs for port in graph.cache}
    sizes: dict[str, tuple[object, object]] = {
        "layers": (graphs[-1].layers.stop, len(reference.layers)),
        "layers with a cache": (len(owners), sum(call.has_cache for call in reference.calls)),
        "recurrent states": (
            sum(len(graph.states) for graph in graphs),
            sum(map(len, reference.state_shapes.values())),
        ),
        "logits": (bundle.vocabulary, reference.skeleton(reference.head).out_features),
    }
    if len(graphs) > 1 or graphs[0].entry_lookup:
        sizes["hidden channels"] = (graphs[-1].entry.shape[-1], reference.hidden_size)
    if any(have != wanted for have, wanted in sizes.values()):
        return sizes
    for group in (group for graph in graphs for group in graph.groups if group.cos):
        pairs = len(reference.rotary.of(group.name).frequencies)
        whose = "" if group.name == GLOBAL else f" for {group.name} layers"
        sizes[f"RoPE pairs{whose}"] = (group.cos and group.cos.shape[-1], pairs)
    return _state_sizes(graphs, reference) | _cache_sizes(graphs, reference) | sizes


def _state_sizes(graphs: tuple[Graph, ...], reference: Reference) -> dict[str, tuple[object, object]]:
    sizes: dict[str, tuple[object, object]] = {}
    for port in (port for graph in graphs for port in graph.states):
        have, wanted = list(port.new.shape), list(reference.state_shapes.get(port.layer, {}).get(port.kind, ()))
        lacks_the_oldest_input = port.kind == "conv" and [*have[:-1], have[-1] + 1] == wanted
        sizes[f"as {port}"] = (have, have if lacks_the_oldest_input else wanted or "none")
    return sizes


def _cache_sizes(graphs: tuple[Graph, ...], reference: Reference) -> dict[str, tuple[object, object]]:
    shapes = reference.cache_shapes
    sizes: dict[str, tuple[object, object]] = {}
    for port in (port for graph in graphs for port in graph.cache):
        heads, size = shapes[port.layer][port.kind == "value"] if port.layer in shapes else (0, 0)
        sizes[f"cache heads in layer {port.layer}"] = (port.heads.stop, heads)
        sizes[f"channels a head in the {port.kind}s of layer {port.layer}"] = (port.head_size, size)
        if port.group == SLIDING and reference.group_name(port.layer) == GLOBAL:
            sizes[f"sliding caches in layer {port.layer}"] = (1, 0)
    return sizes
