"""Fixes as somebody needs them who has only Genie's config to change."""

import json
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GenieConfig, scaling_keys
from context_bins.findings import Finding
from context_bins.model.rope import Rope
from context_bins.model.settings import model_settings


def in_the_configs_words(finding: Finding, genie: GenieConfig | None, bundle: Bundle) -> Finding:
    change = _change(finding, genie, bundle) if finding.origin in ("host", "prompt") else None
    return (
        replace(finding, fix=f"In {genie.path.name if genie else 'the Genie config'}, {change}.") if change else finding
    )


def _change(finding: Finding, genie: GenieConfig | None, bundle: Bundle) -> str | None:
    model = model_settings(bundle.checkpoint().folder)
    rope, scaling = model.rope or Rope(), "`dialog.engine.model.positional-encoding.rope-scaling`"
    if finding.cause == "rope-theta":
        also = f", and {scaling} to {json.dumps(scaling_keys(rope))}" if finding.values.get("lacks_scaling") else ""
        return f"set `{genie.keys['rope-theta'] if genie else 'rope-theta'}` to {rope.rope_theta:.10g}{also}"
    if finding.cause == "rope-scaling" and rope.rope_type == "default":
        return f"remove {scaling}"
    if finding.cause == "rope-scaling" and scaling_keys(rope):
        return f"set {scaling} to {json.dumps(scaling_keys(rope))}"
    if finding.cause == "stop-token":
        return f"set `dialog.context.eos-token` to {finding.values.get('stop_ids') or list(model.stop_ids or ())}"
    if "bos" in finding.values:
        return "set `dialog.context.bos-token` to -1. Or else leave BOS out of the prompt's text"
    if "missing" in finding.values:
        lacking = [graph.binary for graph in bundle.graphs if graph.shard in finding.values["missing"]]
        files = ", ".join(dict.fromkeys(binary.path.name for binary in lacking if binary))
        return f"list every part in `dialog.engine.model.binary.ctx-bins`, {files or 'that one'} too"
    return None
