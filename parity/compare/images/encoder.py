"""Are the encoder's outputs what PyTorch gives for the pixels that it was fed? If not, from which block on?"""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from context_bins.contract.graphs import Encoder
from context_bins.contract.tensors import Array
from context_bins.vision.tower import Tower
from parity import policy
from parity.compare.outputs.errors import TapError, edges, tap_error
from parity.measure import relative_error
from parity.reference.batch import Precision
from parity.reference.noise import rounding
from qnn_runner.programs import program_of

Values = dict[str, Array]  # by a module's or an output's name, each [rows, 1, channels]
_PATCHES = ""  # the name of the first block's input


@dataclass(frozen=True)
class WrongPart:
    module: str | None  # the first block whose result the graph does not have. None for what comes before them
    error: float  # of the graph's nearest tensor


@dataclass(frozen=True, eq=False)
class EncoderCheck:
    tower: Tower
    encoder: Encoder
    inputs: Mapping[str, Array]  # native
    precision: Precision
    basis: Array | None = None  # the map into the shards' hidden state, if that is not PyTorch's

    def errors(self, outputs: Mapping[str, Array]) -> dict[str, TapError]:
        """Of those among its native outputs that are given."""
        errors = {}
        for spec in (spec for spec in self.encoder.results if spec.name in outputs):
            expected = self._expected[spec.name]
            observed, known = spec.decode(outputs[spec.name]).reshape(expected.shape), np.ones(expected.shape[:2], bool)
            errors[spec.name] = tap_error(
                observed, known, expected, edges([spec], len(expected)), self._floors[spec.name]
            )
        return errors

    def on_host(self) -> "EncoderCheck":
        floats = self.encoder.source.arithmetic.floats if self.encoder.source else "float32"
        return replace(self, precision=replace(self.precision, floats=floats))

    def first_wrong_part(self) -> WrongPart | None:
        """On the host. The graph's tensors are recognised by their values, so their names do not matter."""
        parts = {name: rows for name, rows in self._expected.items() if name in (_PATCHES, *self.tower.blocks)}
        widest = max(rows.size for rows in parts.values()) // self.encoder.width
        tensors = program_of(self.encoder).inner_values(widest)(self.inputs).values()
        for name, expected in parts.items():
            alike = (each.reshape(expected.shape) for each in tensors if each.size == expected.size)
            nearest = min(alike, key=lambda each: relative_error(each[:4], expected[:4]).mean(), default=None)
            error = policy.NAN_ERROR if nearest is None else float(relative_error(nearest, expected).max())
            if error > policy.FACTOR * self._floors[name or self.tower.blocks[0]]:
                return WrongPart(name or None, error)
        return None

    @cached_property
    def _expected(self) -> Values:
        return self._run(None)

    @cached_property
    def _floors(self) -> dict[str, float]:
        samples = [self._run(seed) for seed in range(policy.NOISE_SAMPLES)]
        return {
            name: max(policy.LEAST_FLOOR, *(float(relative_error(noisy[name], rows).max()) for noisy in samples))
            for name, rows in self._expected.items()
        }

    def _run(self, seed: int | None) -> Values:
        """With a seed, with rounding."""
        shared = (*self.tower.parameters(), self.tower.weights)
        tower, values = copy.deepcopy(self.tower, {id(each): each for each in shared}), Values()
        pixels = torch.from_numpy(self.encoder.entry.decode(self.inputs[self.encoder.entry.name]).copy())

        def keep(name: str, result: Any) -> None:
            rows = (result[0] if isinstance(result, tuple) else result).numpy(force=True)
            values[name] = rows.reshape(-1, 1, rows.shape[-1]).copy()

        for name in self.tower.blocks:
            tower.get_submodule(name).register_forward_hook(lambda _, __, result, name=name: keep(name, result))
        first = tower.get_submodule(tower.blocks[0])
        first.register_forward_pre_hook(lambda _, given: keep(_PATCHES, given))
        with torch.no_grad(), ExitStack() as stack:
            if seed is not None:  # from there on, since the tables before it are constants in a graph
                first.register_forward_pre_hook(lambda *_: rounding(self.precision, seed)("", tower, stack))
            results = tower(pixels)
        for spec, result in zip(self.encoder.results, results, strict=True):
            keep(spec.name, result if self.basis is None else result @ torch.tensor(self.basis, dtype=torch.float32))
        return values
