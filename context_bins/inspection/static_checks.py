"""Faults that show without running anything. What a correct host can handle is a note, not a finding."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PureWindowsPath

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_ROPE_TYPES, GenieConfig, GenieConfigs
from context_bins.contract.graphs import GLOBAL, SLIDING, Graph
from context_bins.findings import Finding
from context_bins.model.config import ModelConfig, read_config
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings, model_settings

# With 4096 empty slots, a mask of -20 leaks 1e-5 of the attention even when all scores are equal. AI Hub ships -50.
_LEAKING_MASK, _USUAL_MASK = -20, -99
_GENIES_ROPE_PAIRS = 64  # where its config names none


def encoding_notes(bundle: Bundle) -> Iterator[Finding]:
    fix = "The host must requantize there, as qnn-runner does; copying the bytes gives wrong values."
    cuts = [(a.exit, b.entry, b) for pipeline in bundle.pipelines for a, b in pairwise(pipeline.graphs)]
    for shard in range(1, bundle.shards + 1):
        graphs = [graph for graph in bundle.graphs if graph.shard == shard]
        rows = [
            (giving.new, taking.past, target)
            for source in graphs
            for target in graphs
            for giving, taking in zip(source.cache, target.cache, strict=False)
            if taking.past
        ]
        states = [
            (giving.new, taking.past, target)
            for source in graphs
            for target in graphs
            for giving, taking in zip(source.states, target.states, strict=False)
        ]
        for pairs in ([cut for cut in cuts if cut[2].shard == shard], rows, states):
            if differing := [(sent, wanted, graph) for sent, wanted, graph in pairs if sent.storage != wanted.storage]:
                sent, wanted, graph = differing[0]
                message = (
                    f"`{sent.name}` comes out as {sent.describe()}, but {graph.label} takes it in `{wanted.name}` as "
                    f"{wanted.describe()} ({len(differing)} such hand-over(s))."
                )
                yield Finding(
                    message, "host", "encoding-mismatch", graph=graph.kind, shard=shard, tensor=wanted.name, fix=fix
                )


def genie_notes(bundle: Bundle) -> Iterator[Finding]:
    if bundle.has_states:
        message = "Genie 2.51 loads graphs with recurrent layers, but does not carry their state from call to call."
        yield Finding(message, fix="Run them with a host of your own: `qnn-runner header` writes one.")
    # Measured with Genie of QAIRT 2.51: the first token is right and the rest is garbage.
    for context in (pipeline.context for pipeline in bundle.pipelines if pipeline.width == pipeline.slots > 1):
        message = (
            f"The context of {context} is exactly twice the chunk. qnn-runner runs that, but Genie decodes "
            f"garbage from it."
        )
        yield Finding(message, fix="For Genie, export with another --chunk.")


def mask_ranges(graphs: Sequence[Graph]) -> tuple[list[Finding], list[Finding]]:
    """The finding and the note, at most one in all, for the shallowest mask."""
    masks = [(group.mask, graph) for graph in graphs for group in graph.groups]
    depths = [(mask.limits[0] - min(mask.limits[1], 0), mask.name, graph) for mask, graph in masks]
    depth, name, graph = max(depths, key=lambda each: each[0], default=(-np.inf, "", None))
    if graph is None or depth <= _USUAL_MASK:
        return [], []
    leaks = depth > _LEAKING_MASK
    effect = "too little to hide padding and empty slots" if leaks else "which some models' attention scores outweigh"
    finding = Finding(
        f"`{name}` of {graph.label} only reaches {depth:.4g}, {effect}.",
        origin="graph",
        cause="mask-weak",
        confirmed=leaks,
        graph=graph.kind,
        shard=graph.shard,
        tensor=name,
        fix="Calibrate with a mask of -100 or lower." if leaks else "`parity` measures whether it matters.",
    )
    return ([finding], []) if leaks else ([], [finding])


def genie_config(genie: GenieConfig, graphs: Sequence[Graph], model_folder: Path) -> list[Finding]:
    """Against the graphs and the model's config.json, as far as either is there."""
    model = model_settings(model_folder)
    config = read_config(model_folder / "config.json") if model.rope else None
    pairs = rope_pairs(graphs) if graphs else genie.dialog.rope_pairs or _GENIES_ROPE_PAIRS
    context = max((graph.context for graph in graphs), default=genie.dialog.size or 1)
    findings = [
        *_genie_rope(genie, model, pairs, context),
        *_genie_sizes(genie, graphs, config),
        *genie_stop_ids(genie, model),
        *_genie_files(genie, graphs),
        *_genie_bos(genie, model),
    ]
    return [replace(each, values={**each.values, "config_file": genie.path.name}) for each in findings]


def config_notes(configs: GenieConfigs) -> Iterator[Finding]:
    for genie in configs.foreign:
        reason = "names none of these binaries" if genie.dialog.is_one_htp_engine else "is not for one QnnHtp engine"
        yield Finding(f"{genie.path.name} {reason}, so it was not checked.")
    yield from sampler_notes(configs.own)


def sampler_notes(configs: Sequence[GenieConfig]) -> Iterator[Finding]:
    for genie in configs:
        if (sampler := genie.dialog.sampler) and sampler.greedy and sampler.temp > 0 and sampler.top_k != 1:
            message = f'{genie.path.name} has "greedy": true, which Genie ignores: it samples all the same.'
            yield Finding(message, fix=f"For greedy decoding, set `{genie.root}.sampler.top-k` to 1.")


def rope_pairs(graphs: Sequence[Graph]) -> int:
    """Of the global layers' tables. 0 where the graphs make their own."""
    return next((graph.cos.shape[-1] for graph in graphs if graph.cos and graph.group_name == GLOBAL), 0)


def rope_against_model(rope: Rope | None, where: str, model: Settings, pairs: int, context: int) -> Iterator[Finding]:
    if rope is None or model.rope is None or not pairs:
        return
    wanted = model.rope
    if not np.isclose(rope.rope_theta, wanted.rope_theta, rtol=1e-6):
        message = f"{where} has RoPE theta {rope.rope_theta:.10g}, and the model's is {wanted.rope_theta:.10g}."
        yield Finding(message, "host", "rope-theta", True, fix=f"Set the theta in {where} to {wanted.rope_theta:.10g}.")
    rescaled = replace(rope, rope_theta=wanted.rope_theta)
    if not np.allclose(rescaled.frequencies(pairs, context), wanted.frequencies(pairs, context), rtol=1e-4, atol=0):
        message = f"{where} has {rope.scaling_in_words}, and the model has {wanted.scaling_in_words}."
        yield Finding(
            message, "host", "rope-scaling", True, fix=f"Copy rope_scaling from the model's config.json to {where}."
        )


def _genie_rope(genie: GenieConfig, model: Settings, pairs: int, context: int) -> Iterator[Finding]:
    """Genie refuses config.json's spelling of a scaling, and has no keys for some types."""
    wanted = model.rope or Rope()
    for finding in rope_against_model(genie.settings.rope, genie.path.name, model, pairs, context):
        if finding.cause == "rope-theta" or wanted.rope_type in GENIE_ROPE_TYPES:
            yield replace(finding, fix=genie.in_words(genie.keys_for(wanted, pairs)))
        else:
            fix = f"No keys of Genie's are known for {wanted.rope_type} scaling. See your release's manual for them."
            yield replace(finding, fix=fix)


def _genie_sizes(genie: GenieConfig, graphs: Sequence[Graph], config: ModelConfig | None) -> Iterator[Finding]:
    """Against the graphs, or against the model where no graph says."""
    dialog, config = genie.dialog, config or ModelConfig()
    if any(SLIDING in graph.by_group for graph in graphs):  # which group a size is meant for is not known
        dialog = dialog.model_copy(update={"head_size": None, "rope_pairs": None})
    by_config = config.hidden_size and config.num_attention_heads and config.hidden_size // config.num_attention_heads
    sizes = {
        "n-vocab": (dialog.vocabulary, [graph.exit.shape[-1] for graph in graphs if graph.predicts], config.vocab_size),
        "kv-dim": (
            dialog.head_size,
            [graph.cache[0].head_size for graph in graphs if graph.cache],
            config.head_dim or by_config,
        ),
        "rope-dim (or pos-id-dim)": (dialog.rope_pairs, [graph.cos.shape[-1] for graph in graphs if graph.cos], None),
    }
    if dialog.size and graphs and dialog.size > (largest := max(graph.context for graph in graphs)):
        sizes["context size"] = (dialog.size, [largest] if any(graph.mask for graph in graphs) else [], None)
    for key, (said, in_graphs, in_model) in sizes.items():
        if said is not None and (wanted := in_graphs[0] if in_graphs else in_model) and said != wanted:
            message = (
                f"{genie.path.name} has {key} {said}, and the {'graphs have' if in_graphs else 'model has'} {wanted}."
            )
            yield Finding(message, "host", fix=f"Set {key} to {wanted}.", values={"config": {genie.keys[key]: wanted}})


def _genie_files(genie: GenieConfig, graphs: Sequence[Graph]) -> Iterator[Finding]:
    """Of a list that names this bundle's files at all. It may leave out whole contexts, or the prompt graphs."""
    listed = {PureWindowsPath(path).name: path for path in genie.dialog.files or ()}  # which reads either slash
    files = {graph: graph.binary.path.name for graph in sorted(graphs, key=lambda each: each.shard) if graph.binary}
    shapes = {(graph.width, graph.context) for graph, name in files.items() if name in listed}
    needed = dict.fromkeys(name for graph, name in files.items() if (graph.width, graph.context) in shapes)
    missing = [name for name in needed if name not in listed]
    if missing:
        known = next(name for name in listed if name in needed)
        wanted = [listed.get(name, listed[known].removesuffix(known) + name) for name in needed]
        yield Finding(
            f"{genie.path.name} does not list {', '.join(missing)}, so Genie runs the model without it.",
            "host",
            "shard-order",
            True,
            fix=f"Add {', '.join(missing)} to `{genie.keys['ctx-bins']}`, in the order of the shards.",
            values={"config": {genie.keys["ctx-bins"]: wanted}},
        )


def _genie_bos(genie: GenieConfig, model: Settings) -> Iterator[Finding]:
    added = genie.settings.bos_id
    if None not in (added, model.bos_id) and added != model.bos_id:
        message = f"{genie.path.name} starts each dialog with token {added}, and the model's BOS is {model.bos_id}."
        values = {"config": {genie.keys["bos-token"]: model.bos_id}}
        yield Finding(message, "prompt", fix=f"Set bos-token to {model.bos_id}, or to -1 for none.", values=values)


def genie_stop_ids(genie: GenieConfig, model: Settings) -> Iterator[Finding]:
    if missing := [token for token in model.stop_ids or () if token not in (genie.settings.stop_ids or ())]:
        message = f"{genie.path.name} does not stop at {missing}, which the model ends with."
        values = {"stop_ids": missing, "config_file": genie.path.name}
        yield Finding(message, "prompt", "stop-token", True, fix=f"Add {missing} to eos-token.", values=values)
