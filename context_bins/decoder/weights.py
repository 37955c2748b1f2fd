"""A checkpoint's weights under the model's own names, read one at a time."""

import copy
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from context_bins.contract.tensors import Array
from context_bins.decoder.adapter import Adapter
from context_bins.decoder.skeleton import config_of, empty_model
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.progress import track

_LEFTOVERS = r"\.(inv_freq|attention\.bias|masked_bias)$"  # buffers that old checkpoints store
_LANGUAGE_MODEL = "language_model."  # before its weights, in a vision model that transformers does not have


def whole_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """All in memory, for work that needs the model's own `forward`."""
    model = empty_model(config_of(checkpoint))
    weights, state, by_parameter = Weights(checkpoint, model), {}, {}
    for name, empty in track(model.state_dict(keep_vars=True).items(), "Reading the model"):
        key = weights.identity(name)
        if key not in by_parameter:
            values = torch.from_numpy(weights.of_shape(name, tuple(empty.shape)))
            by_parameter[key] = values.to(dtype if empty.is_floating_point() else empty.dtype)
        state[name] = by_parameter[key]
    model.load_state_dict(state, assign=True)
    return model


class Weights:
    """transformers renames some tensors as it loads them, and joins others, such as a layer's experts. So does this."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self._checkpoint, self._model = checkpoint, model
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
        self._renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
        self._wanted = model.state_dict()
        self._sound: set[str] = set()  # those that were searched for NaN. A large model is read many times
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)  # stored name, converter's pattern
        for stored in sorted(checkpoint.names, key=loading.dot_natural_key):
            name, pattern = self._renamed(stored)
            for target in self._targets(name, pattern):
                self._sources[target].append((stored, pattern))
        folder = checkpoint.adapter
        self._adapter = Adapter(folder, model.config, self._to_adapt, checkpoint.identity) if folder else None

    def __getitem__(self, name: str) -> Array:
        """As float32, with the adapter merged in."""
        return self._adapter.merged(name) if self._adapter else self._of_the_base(name)

    def adapted(self, name: str) -> Array | None:
        """None unless the adapter changes it."""
        return self[name] if self._adapter and self._adapter.changes(name) else None

    def of_shape(self, name: str, shape: tuple[int, ...]) -> Array:
        return self._checked(name, self[name], shape)

    def identity(self, name: str) -> object:
        """Equal for parameters that are tied."""
        [(stored, pattern), *_] = self._sources_of(name)
        return (name,) if pattern or (self._adapter and self._adapter.changes(name)) else stored

    def rows(self, name: str, ids: Sequence[int]) -> Array:
        """Of a table that may be too large to read whole."""
        [(stored, pattern), *_] = self._sources_of(name)
        if pattern or (self._adapter and self._adapter.changes(name)):
            return np.asarray(self[name][list(ids)])
        table = safe_open(self._checkpoint.file_of(stored), framework="pt").get_tensor(stored)
        return np.asarray(table[list(ids)].float().numpy())

    def unused(self, prefix: str) -> list[str]:
        """Stored tensors within a module that it has no place for."""
        strays = (name for name in self._sources if name.startswith(f"{prefix}.") and name not in self._wanted)
        ignored = "|".join([_LEFTOVERS, *(self._model._keys_to_ignore_on_load_unexpected or ())])
        return [self._sources[name][0][0] for name in strays if not re.search(ignored, name)]

    def _checked(self, name: str, values: Array, shape: tuple[int, ...]) -> Array:
        if values.shape != shape:
            raise QnnRunnerError(
                f"{self._checkpoint.ref.name}: {name} is {list(values.shape)}, but config.json implies {list(shape)}. "
                "Use the config that came with the weights."
            )
        return values

    def _to_adapt(self, name: str) -> Array:
        return self._checked(name, self._of_the_base(name), tuple(self._wanted[name].shape))

    def _of_the_base(self, name: str) -> Array:
        sources = self._sources_of(name)
        [(stored, pattern), *_] = sources
        tensor = self._converted(name, sources) if pattern else self._mapped(stored)
        # PyTorch reads the mapped file without a copy and converts on every core, into numpy's huge pages.
        values = np.empty(tensor.shape, np.float32)
        converted = torch.from_numpy(values).copy_(tensor)
        if name in self._sound or converted.sum().isfinite() or name not in dict(self._model.named_parameters()):
            self._sound.add(name)
            return values
        raise QnnRunnerError(
            f"{self._checkpoint.ref.name}: {name} holds NaN or infinity. Give a sound checkpoint as the reference."
        )

    def _sources_of(self, name: str) -> list[tuple[str, str | None]]:
        """As in transformers, a head that is stored counts even where the config says that it is tied."""
        ties = self._model.get_expanded_tied_weights_keys(all_submodels=True) if name not in self._sources else {}
        for spelling in (name, ties.get(name), *(target for target, source in ties.items() if source == name)):
            if spelling in self._sources:
                return self._sources[spelling]
        raise QnnRunnerError(
            f"{self._checkpoint.ref.name} has no tensor {name}, which a {self._model.config.model_type!r} model needs. "
            "Check that config.json is this model's."
        )

    def _mapped(self, stored: str) -> Tensor:
        tensor: Tensor = safe_open(self._checkpoint.file_of(stored), framework="pt").get_tensor(stored)
        return tensor

    def _renamed(self, stored: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        readings = [
            loading.rename_source_key(key, renamings, converters, prefix, self._wanted)
            for key in dict.fromkeys((stored, stored.removeprefix(_LANGUAGE_MODEL)))
            for renamings, converters in ((self._renamings, self._converters), ([], []))
        ]
        name, pattern = next((each for each in readings if each[0] in self._wanted), readings[0])
        return name, pattern

    def _converter(self, pattern: str | None) -> Any:
        return next(each for each in reversed(self._converters) if pattern in each.source_patterns)

    def _targets(self, name: str, pattern: str | None) -> list[str]:
        """A converter may cut one stored tensor into several."""
        if pattern is None:
            return [name]
        first, *others = self._converter(pattern).target_patterns
        return [name, *(name.replace(first, other) for other in others)]

    def _converted(self, name: str, sources: Sequence[tuple[str, str | None]]) -> Tensor:
        converter = copy.deepcopy(self._converter(sources[0][1]))
        first_target, _ = self._renamed(sources[0][0])
        for stored, pattern in sources:
            converter.add_tensor(first_target, stored, pattern, lambda stored=stored: self._mapped(stored))
        result = converter.convert(first_target, model=self._model, config=self._model.config)[name]
        tensor: Tensor = result[0] if isinstance(result, list) else result
        return tensor
