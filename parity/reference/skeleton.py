"""transformers' model without its weights, and what its own `forward` does around the layers."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

_FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm")

Glue = Callable[[Tensor], Tensor]


class Unsupported(Exception):
    """Why a model cannot be run a layer at a time."""


@dataclass(frozen=True)
class Skeleton:
    """The model, and the PyTorch names of its stages."""

    model: Any
    embedding: str
    layers: list[str]
    final_norm: str
    head: str


def build_skeleton(config: Any) -> Skeleton:
    # Buffers, such as an embedding's scale, are not in the checkpoint, so only parameters may be left empty.
    with register_module_parameter_registration_hook(_without_values), torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", dtype=torch.float32, trust_remote_code=False
        )
    model.eval().requires_grad_(False)
    trunk = model.base_model
    final_norms = [getattr(trunk, name) for name in _FINAL_NORMS if hasattr(trunk, name)]
    if not (final_norms and hasattr(trunk, "layers") and hasattr(trunk, "rotary_emb")):
        raise Unsupported("it is not a stack of decoder layers with RoPE")
    names = {module: name for name, module in model.named_modules()}
    return Skeleton(
        model,
        embedding=names[model.get_input_embeddings()],
        layers=[names[layer] for layer in trunk.layers],
        final_norm=names[final_norms[0]],
        head=names[model.get_output_embeddings()],
    )


def _without_values(_: nn.Module, __: str, parameter: nn.Parameter | None) -> Any:
    if parameter is None or parameter.is_meta:
        return None
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def find_glue(skeleton: Skeleton) -> dict[str, Glue]:
    """By stage, what `forward` does to its result, such as a factor on the embedding or a cap on the logits.

    Each is that `forward` itself with every stage stood in for, so no list of such things is needed.
    """
    shell = _Shell(skeleton)
    probe = torch.linspace(-100, 100, skeleton.model.config.hidden_size)[None, None]
    candidates = {skeleton.embedding: shell.after_embedding, skeleton.head: shell.after_head}
    return {name: glue for name, glue in candidates.items() if not torch.equal(glue(probe), probe)}


class _Shell:
    """A copy of the model whose embedding and head give what they are told to, and whose layers do nothing."""

    def __init__(self, skeleton: Skeleton) -> None:
        model = skeleton.model
        self._embedded = self._logits = torch.empty(0)
        forwards: dict[str, Callable[..., Tensor]] = {
            skeleton.embedding: lambda _: self._embedded,
            skeleton.head: lambda _: self._logits,
        }
        for name in (*skeleton.layers, skeleton.final_norm):
            forwards[name] = lambda hidden, *_, **__: hidden
        shared = {id(model.config): model.config}
        for name, forward in forwards.items():
            module = model.get_submodule(name)
            shared[id(module)] = stand_in = copy.copy(module)
            stand_in.forward = forward
        self._model = copy.deepcopy(model, shared)

    def after_embedding(self, embedded: Tensor) -> Tensor:
        """[1, rows, E]"""
        self._embedded = embedded.cpu()
        ids = torch.zeros(embedded.shape[:2], dtype=torch.long)
        hidden: Tensor = self._model.base_model(input_ids=ids, use_cache=False).last_hidden_state
        return hidden.to(embedded.device)

    def after_head(self, logits: Tensor) -> Tensor:
        """[1, rows, vocabulary]"""
        self._embedded = torch.zeros(1, 1, self._model.config.hidden_size)
        self._logits = logits.cpu()
        result: Tensor = self._model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False).logits
        return result.to(logits.device)
