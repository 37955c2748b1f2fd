"""A PEFT adapter, merged by peft itself into one module's weights at a time."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from context_bins.system.files import read_json


class Adapter:
    """`model` has no weights, and is taken over."""

    def __init__(self, folder: Path, model: Any) -> None:
        try:
            import peft
        except ImportError as error:
            raise QnnRunnerError(
                f"{folder} holds an adapter, which needs the extra `adapters`. In a clone, run: "
                "pip install '.[adapters]'"
            ) from error
        keys = read_json(folder / ADAPTER_CONFIG, dict[str, Any])
        self._model = _with_blank_weights(model)
        model.name_or_path = keys.get("base_model_name_or_path")
        try:
            config = peft.PeftConfig.from_peft_type(**keys)
            if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
                raise ValueError("it acts on the prompt, and not just on the weights")
            wrapped = peft.get_peft_model(model, config, low_cpu_mem_usage=True)
            stored = {name: tensor.float() for name, tensor in load_file(folder / ADAPTER_WEIGHTS).items()}
            result = peft.set_peft_model_state_dict(wrapped, stored, low_cpu_mem_usage=True)
            empty = [name for name in result.missing_keys if ".default" in name]
            if result.unexpected_keys or empty:
                raise ValueError(f"it does not fit the model at {[*result.unexpected_keys, *empty][0]}")
        except Exception as error:  # peft reports a bad adapter with many exception types.
            reason = " ".join(str(error).split())[:300]
            raise QnnRunnerError(
                f"The adapter in {folder} cannot be merged: {reason}. Check its adapter_config.json, and that it is "
                "this model's. Or merge it with peft and give the result as the model."
            ) from error

    def changes(self, name: str) -> bool:
        module, _, parameter = name.rpartition(".")
        owner = self._model.get_submodule(module)
        return _is_tuned(owner) or _is_loaded(getattr(_in_use(owner), parameter, None))

    def merged(self, name: str, read: Callable[[str], Array]) -> Array:
        """`read` gives the base model's parameters."""
        if not self.changes(name):
            return read(name)
        path, _, parameter = name.rpartition(".")
        original = self._model.get_submodule(path)
        blank = {key: held for key, held in _base(original).named_parameters(recurse=False) if not _is_loaded(held)}
        stored = {id(held): nn.Parameter(torch.from_numpy(read(f"{path}.{key}")), False) for key, held in blank.items()}
        module = copy.deepcopy(original, stored)
        base = _base(module)
        while _is_tuned(module):
            module.merge()
            module = module.base_layer
        return np.ascontiguousarray(getattr(base, parameter).numpy(force=True))


def _with_blank_weights(model: Any) -> Any:
    """One zero each, on the CPU. peft moves an adapter to its weight's device, and would lose it on an empty one."""
    for module in model.modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, key, nn.Parameter(torch.zeros(()).expand(parameter.shape), requires_grad=False))
    return model


def _base(module: Any) -> Any:
    return module.get_base_layer() if _is_tuned(module) else _in_use(module)


def _is_tuned(module: Any) -> bool:
    return hasattr(module, "merge")


def _in_use(module: Any) -> Any:
    """An adapter may bring a whole copy of a module."""
    return module.modules_to_save["default"] if isinstance(getattr(module, "modules_to_save", 0), nn.Module) else module


def _is_loaded(value: Any) -> bool:
    return isinstance(value, nn.Parameter) and any(value.stride())
