"""transformers' model without its weights, and the names of its stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.config import read_config_keys, transformers_config


class Unsupported(Exception):
    """Why a model cannot be taken apart."""


@dataclass(frozen=True)
class Skeleton:
    """The model, and the PyTorch names of its stages."""

    model: Any
    trunk: str  # the module that holds all but the head
    embedding: str
    layers: list[str]
    final_norm: str
    head: str

    @property
    def config(self) -> Any:
        """Of the language model."""
        return self.model.config.get_text_config(decoder=True)

    @property
    def stages(self) -> list[str]:
        return [self.embedding, *self.layers, self.final_norm, self.head]

    @property
    def extras(self) -> list[str]:
        """Other modules of the trunk that have weights, such as a further embedding for each layer."""
        trunk = self.model.get_submodule(self.trunk).named_modules(prefix=self.trunk)
        with_weights = (name for name, module in trunk if list(module.parameters(recurse=False)))
        stages = tuple(f"{stage}." for stage in self.stages)
        return [name for name in with_weights if not f"{name}.".startswith(stages)]


def config_of(checkpoint: Checkpoint) -> Any:
    keys = read_config_keys(checkpoint.folder / "config.json")
    try:
        return transformers_config(keys)
    except Exception as error:  # transformers reports a bad config with many exception types.
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise QnnRunnerError(
            f"transformers cannot build {checkpoint.ref.name}: {reason}. Check --model and its config.json."
        ) from error


@contextmanager
def refusing(config: Any, purpose: str, advice: str) -> Iterator[None]:
    """Whatever a model raises when it is called in a way that it does not expect becomes a refusal by name."""
    try:
        yield
    except QnnRunnerError:
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, Unsupported) else f"taken apart, it raises {error!r:.200}"
        raise QnnRunnerError(
            f"The architecture {config.model_type!r} is not supported {purpose}: {reason}. {advice}"
        ) from error


def empty_model(config: Any) -> Any:
    """Buffers, such as an embedding's scale, are not in the checkpoint, so only parameters are left without values."""
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with register_module_parameter_registration_hook(_without_values), torch.random.fork_rng(devices=[]):
        model = kind.from_config(
            config,
            attn_implementation="eager",
            experts_implementation="eager",
            dtype=torch.float32,
            trust_remote_code=False,
        )
    return model.eval().requires_grad_(False)


def build_skeleton(config: Any) -> Skeleton:
    model = empty_model(config)
    names = {module: name for name, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names.get(model.get_output_embeddings())
    trunk = embedding.rpartition(".")[0]
    children = dict(model.get_submodule(trunk).named_children())
    count = getattr(config.get_text_config(decoder=True), "num_hidden_layers", 0)
    stacks = [each for each in children.values() if isinstance(each, nn.ModuleList) and len(each) >= count > 0]
    norms = [each for name, each in children.items() if "Norm" in type(each).__name__ and "per_layer" not in name]
    if not (stacks and norms and head):
        raise Unsupported("it is not an embedding, a stack of decoder layers, a norm and a head")
    # A vision model's `forward` may read a row of the table, or move the rows to where its encoder's weights are.
    # Zeros in one place cost no memory.
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if name == f"{embedding}.weight" or (trunk and not name.startswith((f"{trunk}.", f"{head}."))):
            path, _, key = name.rpartition(".")
            setattr(model.get_submodule(path), key, _zeros_in_one_place(empty))
    layers = [names[layer] for layer in stacks[0][:count]]
    return Skeleton(model, trunk, embedding, layers, names[children.get("norm", norms[-1])], head)


def _zeros_in_one_place(empty: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(torch.zeros(()).expand(empty.shape), requires_grad=False)


def _without_values(_: nn.Module, __: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), requires_grad=False)
