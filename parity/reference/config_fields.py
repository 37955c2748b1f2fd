"""The fields of the model's config that change its result, and the patch that gives one of them another value.

No field is known by its meaning. transformers builds the model again with the other value, and the two are compared.
"""

import copy
import dataclasses
import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from context_bins.contract.tensors import Array
from context_bins.decoder.shell import Glue
from context_bins.model.config import read_config_keys, transformers_config
from parity.reference.model import Decoder, Reference
from parity.reference.self_check import narrow_logits

WINDOW = "sliding_window"  # from which transformers makes the masks of every model type
_NO_WINDOW = 1 << 17  # stands in for None, which a model with sliding layers refuses
_PROBE = 1 / 64  # of a number: a cap or a limit then acts even on a narrow copy's small values


@dataclass(frozen=True)
class Field:
    name: str
    value: Any  # the model's
    usual_values: tuple[Any, ...]  # that an exporter may use in its place
    probe: float | None  # another real number, if it takes any


@dataclass(frozen=True, eq=False)
class Variant:
    """What another value of a field changes. It is a patch."""

    field: str
    value: Any
    attributes: Mapping[str, Mapping[str, Any]]  # by module
    glue: Mapping[str, Glue]  # by stage
    windows: Mapping[str, int | None]  # by layer

    def __call__(self, name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, module in stage.named_modules(prefix=name):
            for attribute, value in self.attributes.get(path, {}).items():
                setattr(module, attribute, value)
            if "config" in vars(module):  # which it may read as it runs
                module.config = copy.copy(module.config)
                _set(module.config, self.field, self.value)
        if name in self.glue:
            if not hasattr(stage, "glue"):
                stage.register_forward_hook(lambda module, _, result: module.glue(result))
            stage.glue = self.glue[name]  # type: ignore[assignment]
        if name in self.windows:
            stage.window = self.windows[name]  # type: ignore[assignment]


def fields_that_matter(reference: Reference) -> list[Field]:
    """Beyond Llama's, each of which is a size or has a cause of its own."""
    return _fields_that_matter(json.dumps(read_config_keys(reference.checkpoint.folder / "config.json")))


@lru_cache(maxsize=8)
def _fields_that_matter(config_text: str) -> list[Field]:
    whole = transformers_config(json.loads(config_text))
    fields = list(_own_fields(whole.get_text_config(decoder=True)))
    logits = narrow_logits(whole) if fields else np.empty(0)
    return [field for field in fields if field.name == WINDOW or _changes_the_logits(whole, field, logits)]


def _own_fields(config: Any) -> Iterator[Field]:
    """Single values come before lists, such as the layers' types, which often say the same at more length."""
    of_llama = {field.name for field in dataclasses.fields(transformers.LlamaConfig)}
    declared: dict[str, Any] = {field.name: getattr(config, field.name, None) for field in dataclasses.fields(config)}
    for name in sorted(declared.keys() - of_llama, key=lambda name: (isinstance(declared[name], list), name)):
        value, default = declared[name], getattr(type(config), name, None)
        usual = [each for each in _usual_values(value, default) if each != value and _takes(config, name, each)]
        is_real = type(value) in (int, float) and value > 0 and _takes(config, name, value * _PROBE)
        if usual or is_real:
            distinct = tuple(each for at, each in enumerate(usual) if each not in usual[:at])
            yield Field(name, value, distinct, value * _PROBE if is_real else None)


def _usual_values(value: Any, default: Any) -> list[Any]:
    """Llama's behaviour, which is to have no such switch, limit, factor or pattern; the default; a miscount."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, list):
        return [[each] * len(value) for each in value]
    if isinstance(value, int):
        return [None, 1.0, default, value - 1, value + 1]
    return [None, 1.0, default] if isinstance(value, float) else [None, default]


def _takes(config: Any, name: str, value: Any) -> bool:
    with suppress(Exception):  # transformers reports a bad config with many exception types.
        _set(copy.copy(config), name, value)
        return True
    return False


def _set(config: Any, name: str, value: Any) -> None:
    setattr(config, name, _NO_WINDOW if name == WINDOW and value is None else value)


def _with_value(whole: Any, name: str, value: Any) -> Any:
    other = copy.deepcopy(whole)
    _set(other.get_text_config(decoder=True), name, value)
    return other


def _changes_the_logits(whole: Any, field: Field, logits: Array) -> bool:
    """At the first other value that it runs with."""
    values = field.usual_values if field.probe is None else [field.probe]
    others = (_narrow_logits_with(whole, field.name, value) for value in values)
    return not np.array_equal(next((each for each in others if each is not None), logits), logits)


def _narrow_logits_with(whole: Any, name: str, value: Any) -> Array | None:
    with suppress(Exception):  # whatever a model raises when its fields do not fit each other
        return narrow_logits(_with_value(whole, name, value))
    return None


def usual_variants(reference: Reference, field: Field) -> Iterator[Variant]:
    """A config may take a value, such as None for a factor, that the model cannot run with."""
    whole = reference.skeleton("").config
    for value in field.usual_values:
        variant = variant_of(reference, field.name, value)
        if variant and _narrow_logits_with(whole, field.name, value) is not None:
            yield variant


def variant_of(reference: Reference, field: str, value: Any) -> Variant | None:
    """None if the model then has other modules or weights, or if the difference is in what the host feeds."""
    try:
        other = reference.configured_by(_with_value(reference.skeleton("").config, field, value))
    except Exception:  # whatever a model raises when its fields do not fit each other
        return None
    if _structure(other) != _structure(reference):
        return None
    by_layer = zip(reference.layers, reference.windows_in_context, other.windows_in_context, strict=True)
    windows = {layer: new for layer, old, new in by_layer if new != old}
    if (windows or field == WINDOW) and not (windows and reference.graphs_apply_windows):
        return None
    return Variant(field, value, _other_attributes(reference, other), _other_glue(reference, other), windows)


def _modules(decoder: Decoder) -> dict[str, nn.Module]:
    stages = [decoder.embedding, *decoder.layers, decoder.final_norm, decoder.head]
    return {path: module for stage in stages for path, module in decoder.skeleton(stage).named_modules(prefix=stage)}


def _structure(decoder: Decoder) -> list[object]:
    modules = [
        (path, type(module), [(name, each.shape) for name, each in module.named_parameters(recurse=False)])
        for path, module in _modules(decoder).items()
    ]
    return [*modules, *((call.rope, call.kv_source) for call in decoder.calls)]


def _other_attributes(decoder: Decoder, other: Decoder) -> dict[str, dict[str, Any]]:
    own, found = _modules(decoder), {}
    for path, module in _modules(other).items():
        old = _settings(own[path])
        if changed := {name: value for name, value in _settings(module).items() if not _same(value, old.get(name))}:
            found[path] = changed
    return found


def _settings(module: nn.Module) -> dict[str, Any]:
    plain = {name: each for name, each in vars(module).items() if isinstance(each, int | float | str | tuple | None)}
    return plain | dict(module.named_buffers(recurse=False))


def _same(value: Any, other: Any) -> bool:
    if isinstance(value, Tensor) or isinstance(other, Tensor):
        return type(value) is type(other) and torch.equal(value, other)
    return bool(value == other)


def _other_glue(decoder: Decoder, other: Decoder) -> dict[str, Glue]:
    stages = decoder.glue.keys() | other.glue.keys()
    changed = (stage for stage in stages if not torch.equal(decoder.glue_gains(stage), other.glue_gains(stage)))
    return {stage: other.glue.get(stage, lambda result: result) for stage in changed}
