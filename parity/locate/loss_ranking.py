"""Where quantization loss comes from: how much KL comes back when a part of the model is float again.

The parts are switched in a PyTorch simulation of the shards, whose own KL is stated beside the measured one.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from context_bins.contract.graphs import Graph
from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from context_bins.system.progress import track
from parity.compare.inputs.tolerance import tolerance
from parity.compare.outputs.local import cache_steps
from parity.reference.batch import causal_mask
from parity.reference.forward import FreeRun
from parity.reference.layers import layer_forward
from parity.reference.model import Patch, Reference
from parity.reference.noise import quantized_activations, quantized_cache, round_weights
from parity.reference.patches import set_parameter
from parity.report.data import Recovery

_BUDGET = 0.25  # of the layers' weights, for the advice
_LISTED_MODULES = 8
_CLASSES = ("weights", "head", "activations", "cache")


@dataclass(frozen=True, eq=False)
class Simulation:
    reference: Reference
    graphs: Sequence[Graph]
    weights: Sequence[Patch]  # that quantize the reference's
    ids: Sequence[int]
    activation_bits: int | None

    @cached_property
    def exact(self) -> Array:
        return self._exact_run.logits(self.ids)

    @cached_property
    def _exact_run(self) -> FreeRun:
        return FreeRun(self.reference)

    @cached_property
    def whole_kl(self) -> float:
        return self.kl()

    def kl(
        self,
        float_class: str | None = None,
        float_stages: Collection[str] = (),
        kept: Mapping[str, int | None] | None = None,
    ) -> float:
        """`kept` are modules with the checkpoint's weights, at so many bits or in float."""
        patches = [partial(self._quantize, float_class, float_stages), partial(self._restore, kept or {})]
        return float(kl_divergence(self.exact, FreeRun(self.reference, patches).logits(self.ids)).mean())

    @cached_property
    def ranking(self) -> list[Recovery]:
        """Classes of tensors first, then modules and shards, each from the costliest down."""
        trials: dict[tuple[str, str], Callable[[], float]] = {}
        for kind in filter(self._is_quantized, _CLASSES):
            trials["class", kind] = partial(self.kl, float_class=kind)
        for graph in self.graphs:
            stages = set(self.reference.stages_of(graph)) - {self.reference.embedding}
            trials["shard", str(graph.shard)] = partial(self.kl, float_stages=stages)
        for module in sorted(self._shares, key=lambda name: -self._shares[name])[:_LISTED_MODULES]:
            trials["module", module] = partial(self.kl, kept={module: None})
        ranking = [
            Recovery(*key, self.whole_kl - trials[key]()) for key in track(trials, "Ranking the sources of loss")
        ]
        return sorted(ranking, key=lambda each: (each.kind, -each.recovered))

    def _is_quantized(self, kind: str) -> bool:
        has_coarse_cache = any(port.new.dtype != "float32" for graph in self.graphs for port in graph.cache)
        return {"activations": bool(self.activation_bits), "cache": has_coarse_cache}.get(kind, True)

    def worth_eight_bits(self) -> list[str]:
        """The matrices that give most back for their size, within the budget."""
        shares = self._shares
        sizes = {name: sum(each.numel() for each in self.reference.skeleton(name).parameters()) for name in shares}
        room, kept = _BUDGET * sum(sizes.values()), set()
        for name in sorted(shares, key=lambda name: -shares[name] / sizes[name]):
            if sizes[name] <= room and shares[name] > 0:
                kept.add(name)
                room -= sizes[name]
        return [name for name in shares if name in kept]

    @cached_property
    def _cache(self) -> Patch:
        steps: dict[str, Array] = {}
        for graph in self.graphs:
            steps |= cache_steps(self.reference, tolerance(graph, [graph]), graph)
        return quantized_cache(steps)

    def _quantize(
        self, float_class: str | None, float_stages: Collection[str], name: str, stage: nn.Module, stack: ExitStack
    ) -> None:
        by_class = {
            "head" if name == self.reference.head else "weights": self.weights,
            "activations": [quantized_activations(self.activation_bits)],
            "cache": [self._cache],
        }
        for kind, patches in by_class.items():
            if kind != float_class and name not in float_stages:
                for patch in patches:
                    patch(name, stage, stack)

    def _restore(self, kept: Mapping[str, int | None], name: str, stage: nn.Module, _: ExitStack) -> None:
        for path, module in stage.named_modules(prefix=name):
            if path in kept:
                weight, bits = torch.from_numpy(self.reference.weight(f"{path}.weight")), kept[path]
                set_parameter(module, "weight", round_weights(weight, bits) if bits else weight)

    @cached_property
    def _shares(self) -> dict[str, float]:
        """For each matrix of the layers, the KL's gradient along its rounding error: one backward pass, a layer at a
        time, in place of a forward pass for each."""
        reference, exact = self.reference, torch.from_numpy(self.exact).to(self.reference.device)
        names = [reference.embedding, *reference.layers, reference.final_norm, reference.head]
        rows, inputs = torch.tensor([self.ids], device=reference.device), {}
        for name in names:
            inputs[name] = rows
            with reference.stage(name, self.weights) as stage:
                rows = self._forward(name, stage, rows)
        gradient = (rows.softmax(-1) - exact.softmax(-1)) / len(self.ids)
        shares: dict[str, float] = {}
        for name in reversed(names[1:]):
            gradient, own = self._backward(name, inputs[name], gradient)
            shares = own | shares
        return shares

    def _forward(self, name: str, stage: nn.Module, rows: Tensor) -> Tensor:
        reference, tokens = self.reference, range(len(self.ids))
        if name not in reference.layers:
            return torch.as_tensor(stage(rows))
        layer = reference.layers.index(name)
        mask = causal_mask(tokens, np.zeros(len(tokens), int), 0, reference.windows[layer])
        kv_source = reference.calls[layer].kv_source
        past = None if kv_source is None else self._exact_run.cache[kv_source]
        feed = reference.feed(layer, *reference.rotary.tables(np.array(tokens)), mask, past, np.array(self.ids))
        return layer_forward(stage, rows, feed)[0]

    def _backward(self, name: str, rows: Tensor, gradient: Tensor) -> tuple[Tensor, dict[str, float]]:
        reference = self.reference
        with reference.stage(name, self.weights) as stage, torch.enable_grad():
            modules = stage.named_modules(prefix=name) if name in reference.layers else []
            linear = {path: module for path, module in modules if isinstance(module, nn.Linear)}
            for module in linear.values():
                module.weight = nn.Parameter(module.weight)
            rows = rows.detach().requires_grad_()
            leaves = [rows, *(module.weight for module in linear.values())]
            gradient, *slopes = torch.autograd.grad(
                self._forward(name, stage, rows), leaves, gradient, materialize_grads=True
            )
        shares = {}
        for (path, module), slope in zip(linear.items(), slopes, strict=True):
            right = torch.from_numpy(reference.weight(f"{path}.weight")).to(reference.device)
            shares[path] = float(((module.weight.detach() - right) * slope).sum())
        return gradient, shares
