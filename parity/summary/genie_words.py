"""Fixes as somebody needs them who has only Genie's config to change."""

import json
from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GENIE_ROPE_TYPES, GenieConfig, find_genie_configs, scaling_keys
from context_bins.findings import Finding
from context_bins.inspection.static_checks import rope_pairs
from context_bins.model.rope import Rope
from context_bins.model.settings import Settings, model_settings


def in_the_configs_words(finding: Finding, bundle: Bundle) -> Finding:
    if finding.origin not in ("host", "prompt"):
        return finding
    model, configs = model_settings(bundle.checkpoint().folder), find_genie_configs(bundle.folder).behind(finding)
    if finding.cause in ("rope-theta", "rope-scaling") and (fixes := _rope_fixes(configs, bundle, model)):
        return replace(finding, fix=" ".join(fixes))
    genie = next(iter(configs), None)
    change = _change(finding, genie, bundle, model)
    name = genie.path.name if genie else "the Genie config"
    return replace(finding, fix=f"In {name}, {change}.") if change else finding


def _rope_fixes(configs: Sequence[GenieConfig], bundle: Bundle, model: Settings) -> list[str]:
    """What each really has wrong. Over a few tokens, a wrong theta and a wrong scaling can look alike."""
    if model.rope is None or model.rope.rope_type not in GENIE_ROPE_TYPES:
        return []
    changes = [(genie, genie.keys_for(model.rope, rope_pairs(bundle.graphs))) for genie in configs]
    return [genie.in_words(keys) for genie, keys in changes if keys]


def _change(finding: Finding, genie: GenieConfig | None, bundle: Bundle, model: Settings) -> str | None:
    rope, root = model.rope or Rope(), genie.root if genie else "dialog"
    scaling = f"`{root}.engine.model.positional-encoding.rope-scaling`"
    if finding.cause == "rope-theta":
        also = f", and {scaling} to {json.dumps(scaling_keys(rope))}" if finding.values.get("lacks_scaling") else ""
        return f"set `{genie.keys['rope-theta'] if genie else 'rope-theta'}` to {rope.rope_theta:.10g}{also}"
    if finding.cause == "rope-scaling" and rope.rope_type == "default":
        return f"remove {scaling}"
    if finding.cause == "rope-scaling" and scaling_keys(rope):
        return f"set {scaling} to {json.dumps(scaling_keys(rope))}"
    if finding.cause == "stop-token":
        stop_ids = [*(genie.settings.stop_ids or () if genie else ()), *finding.values.get("stop_ids", ())]
        return f"set `{root}.context.eos-token` to {list(dict.fromkeys([*stop_ids, *(model.stop_ids or ())]))}"
    if "bos" in finding.values:
        return f"set `{root}.context.bos-token` to -1. Or else leave BOS out of the prompt's text"
    if "missing" in finding.values:
        lacking = [graph.binary for graph in bundle.graphs if graph.shard in finding.values["missing"]]
        files = ", ".join(dict.fromkeys(binary.path.name for binary in lacking if binary))
        return f"list every part in `{root}.engine.model.binary.ctx-bins`, {files or 'that one'} too"
    return None
