"""Opening a reference that can be trusted: one that reproduces its model, and has the shards' shape."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import transformers

from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from parity.reference.devices import torch_device
from parity.reference.model import Reference
from parity.reference.self_check import check_against_forward
from parity.reference.skeleton import Unsupported, build_skeleton


def open_reference(bundle: Bundle, device: str = "cpu") -> Reference:
    reference = load_reference(bundle.checkpoint(), bundle.context, device)
    for what, (have, wanted) in _sizes(bundle, reference).items():
        if have != wanted:
            raise QnnRunnerError(
                f"The shards have {have} {what} and {reference.checkpoint.ref.name} has {wanted}. "
                "Give the model that they were made from with --model, and check that no shard is missing."
            )
    return reference


def load_reference(checkpoint: Checkpoint, context: int, device: str = "cpu") -> Reference:
    on_device = torch_device(device)
    transformers.logging.set_verbosity_error()
    try:
        config = _read_config(checkpoint.folder)
    except Exception as error:  # transformers reports a bad config with many exception types.
        raise QnnRunnerError(
            f"transformers cannot build {checkpoint.ref.name}: {_first_line(error)} Check --model."
        ) from error
    try:
        _check_once(checkpoint.folder, config.to_json_string(), context)
        return Reference(checkpoint, build_skeleton(config), context, on_device)
    except QnnRunnerError:
        raise
    except Exception as error:  # whatever a model raises when it is called in a way that it does not expect
        reason = str(error) if isinstance(error, Unsupported) else f"run a layer at a time, it raises {error!r:.200}"
        raise QnnRunnerError(
            f"The architecture {config.model_type!r} is not supported as a reference: {reason}. "
            "Check --model. `audit` and `diff` work with any model."
        ) from error


def _read_config(folder: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


@lru_cache
def _check_once(folder: Path, config_text: str, context: int) -> None:
    """`config_text` is here for the cache's key: the folder may change between calls."""
    check_against_forward(_read_config(folder), context)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _sizes(bundle: Bundle, reference: Reference) -> dict[str, tuple[int, int]]:
    """Each size that the shards show, beside the model's."""
    config, graphs = reference.config, bundle.pipelines[0].graphs
    layered = next(graph for graph in graphs if graph.cache)
    cache_heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = {
        "layers": (graphs[-1].layers.stop, config.num_hidden_layers),
        "logits": (bundle.vocabulary, config.vocab_size),
        "cache heads": (layered.cache[-1].heads.stop, cache_heads),
        "channels a head": (layered.cache[0].head_size, head_size),
    }
    if len(graphs) > 1:
        sizes["hidden channels"] = (graphs[-1].entry.shape[-1], config.hidden_size)
    if layered.cos:
        sizes["RoPE pairs"] = (layered.cos.shape[-1], len(reference.rotary.frequencies))
    return sizes
