"""A bundle's own config.json against the model's. It tells what the graphs were made from, and proves nothing."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from context_bins.contract.graphs import Graph
from context_bins.findings import Finding
from context_bins.model.config import read_config

# Of training, generation and bookkeeping. A graph holds its head whether or not that was tied, and may pad it.
_WITHOUT_EFFECT = re.compile(
    r"^_|^init|^return_|^task_|drop|jitter|loss|dtype|version|token_ids?$|label|cache|checkpointing|_tp$|"
    r"^output_(attentions|hidden_states|router_logits|past)$|"
    r"^(architectures|auto_map|tie_word_embeddings|vocab_size|quantization_config|chunk_size_feed_forward)$|"
    r"^(do_sample|temperature|top_k|top_p|repetition_penalty|max_length)$"
)
# There are several ways to write each of these, so what they come to is compared.
_OF_THE_WINDOWS = re.compile(r"sliding_window|max_window_layers|layer_types")
_OF_ROPE = re.compile(r"^rope_(theta|scaling|parameters|local_base_freq)$|rotary_emb_base|max_position_embeddings")


def against_the_model(own: Path, model: Path, graphs: Sequence[Graph]) -> tuple[list[Finding], list[Finding]]:
    """The findings and the notes, for the fields that both state or have a default for."""
    ours, theirs = _fields(own, graphs), _fields(model, graphs)
    if ours["model_type"] != theirs["model_type"]:
        message = (
            f"The bundle's config.json is of the type {ours['model_type']!r} and the model's of "
            f"{theirs['model_type']!r}, so their fields were not compared."
        )
        return [], [Finding(message, fix="`parity` shows whether the conversion has kept all that the model does.")]
    differing = [field for field in theirs if field in ours and ours[field] != theirs[field]]
    return [_finding(field, ours[field], theirs[field]) for field in differing], []


def _fields(path: Path, graphs: Sequence[Graph]) -> dict[str, Any]:
    config = read_config(path)
    stated = config.model_dump(exclude_unset=True)
    left_out = (_WITHOUT_EFFECT, _OF_THE_WINDOWS, _OF_ROPE)
    fields = {key: value for key, value in stated.items() if not any(each.search(key) for each in left_out)}
    fields["model_type"] = config.model_type
    if config.head_size:
        fields["head_dim"] = config.head_size
    if "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = config.num_key_value_heads or config.num_attention_heads

    context = max(graph.context for graph in graphs)
    if windows := [window if window and window < context else None for window in config.windows()]:
        fields["sliding_window"] = windows[0] if len(set(windows)) == 1 else windows
    if any(graph.positions for graph in graphs):  # or else the host makes the tables, and its settings are checked
        rope = config.rope(path)
        fields |= {"rope_theta": rope.rope_theta, "rope_scaling": rope.scaling_in_words}
    return fields


def _finding(field: str, value: Any, model_value: Any) -> Finding:
    return Finding(
        f"The bundle's config.json has {field} {json.dumps(value)}, and the model's has {json.dumps(model_value)}.",
        cause="config-field",
        fix="Check that --model is the one that was exported. `parity` shows which value the graphs use.",
        values={"field": field, "value": value, "model_value": model_value},
    )
