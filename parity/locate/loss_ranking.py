"""Where quantization loss comes from: how much KL comes back when a part of the model is float again.

The parts are switched in a PyTorch simulation of the shards, whose own KL is stated beside the measured one.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.system.progress import track
from parity.compare.inputs.attention import leeway
from parity.compare.outputs.local import cache_steps
from parity.measure import kl_divergence
from parity.reference.forward import FreeRun, causal_mask
from parity.reference.model import Reference, Tweak, layer_forward
from parity.reference.noise import cache_rounding, quantized_activations, round_weights
from parity.report.data import Recovery

_BUDGET = 0.25  # of the layers' weights, for the advice
_LISTED_MODULES = 8
_CLASSES = ("weights", "head", "activations", "cache")


@dataclass(frozen=True)
class _Simulation:
    reference: Reference
    bundle: Bundle
    weights: Sequence[Tweak]
    ids: Sequence[int]
    exact: Array

    def tweak(self, is_float: Callable[[str, str], bool]) -> Tweak:
        """`is_float` gets a class of tensors and a stage's name."""
        graphs = self.bundle.pipelines[0].graphs
        steps = {name: each for g in graphs for name, each in cache_steps(self.reference, leeway(g, [g]), g).items()}

        def tweak(name: str, stage: nn.Module, stack: ExitStack) -> None:
            parts = {
                "head" if name == self.reference.head else "weights": self.weights,
                "activations": [quantized_activations()],
                "cache": [cache_rounding(steps, new_rows=True)],
            }
            for each in (each for kind, tweaks in parts.items() if not is_float(kind, name) for each in tweaks):
                each(name, stage, stack)

        return tweak

    def kl(
        self, is_float: Callable[[str, str], bool] = lambda *_: False, kept: Mapping[str, int | None] | None = None
    ) -> float:
        """`kept` are modules with the checkpoint's weights, at so many bits or in float."""

        def restore(name: str, stage: nn.Module, _: ExitStack) -> None:
            for path, module in stage.named_modules(prefix=name):
                if kept and path in kept:
                    weight, bits = torch.from_numpy(self.reference.weight(f"{path}.weight")), kept[path]
                    module.weight = nn.Parameter(round_weights(weight, bits) if bits else weight, requires_grad=False)

        logits = FreeRun(self.reference, [self.tweak(is_float), restore]).through(
            self.bundle.pipelines[0].graphs, self.ids
        )
        return float(kl_divergence(self.exact, logits).mean())


def rank_loss(
    reference: Reference, bundle: Bundle, weights: Sequence[Tweak], ids: Sequence[int], finding: Finding
) -> tuple[Finding, list[Recovery]]:
    """The finding with a cause and advice, and the ranking. `weights` are tweaks that quantize the reference's."""
    graphs = bundle.pipelines[0].graphs
    simulation = _Simulation(reference, bundle, weights, ids, FreeRun(reference).through(graphs, ids))
    whole, shares = simulation.kl(), _module_shares(simulation)
    trials: dict[tuple[str, str], Callable[[], float]] = {
        ("class", kind): partial(simulation.kl, partial(_is_class, kind)) for kind in _CLASSES
    }
    for graph in graphs:
        stages = {
            *(reference.layers[layer] for layer in graph.layers),
            *[reference.head, reference.final_norm] * graph.predicts,
        }
        trials["shard", str(graph.shard)] = partial(simulation.kl, partial(_is_in, stages))
    for module in sorted(shares, key=lambda name: -shares[name])[:_LISTED_MODULES]:
        trials["module", module] = partial(simulation.kl, kept={module: None})
    ranking = [Recovery(*key, whole - trials[key]()) for key in track(trials, "Ranking the sources of loss")]
    ranking.sort(key=lambda each: (each.kind, -each.recovered))
    return _advised(finding, simulation, whole, ranking[0], shares), ranking


def _is_class(wanted: str, kind: str, _: str) -> bool:
    return kind == wanted


def _is_in(stages: set[str], _: str, name: str) -> bool:
    return name in stages


def _advised(
    finding: Finding, simulation: _Simulation, whole: float, worst: Recovery, shares: Mapping[str, float]
) -> Finding:
    measured, bits = finding.values["kl"], simulation.bundle.weight_bits
    evidence = (
        f"Rounding alone, simulated in PyTorch on {len(simulation.ids)} tokens, gives a KL of {whole:.3g}; "
        f"with the {worst.name} in float, {whole - worst.recovered:.3g}."
    )
    if not measured / 3 < whole:
        return replace(finding, evidence=(*finding.evidence, evidence, "That is too little to account for the loss."))
    values, fix = dict(finding.values), f"Give the {worst.name} more bits or narrower ranges."
    if worst.name == "weights" and bits and bits < 8:
        kept = _best_value(simulation.reference, shares)
        after = simulation.kl(kept=dict.fromkeys(kept, 8))
        values |= {"keep_8bit": kept, "simulated_kl": whole, "simulated_kl_after": after}
        fix = (
            f"Use --precision w8a16, or, for a simulated KL of {after:.3g} with at most a quarter of the weights "
            f"at 8 bits: --keep-8bit {' '.join(kept)}"
        )
    message = f"{finding.message} Most of it comes from too few bits for the {worst.name}."
    return replace(
        finding,
        message=message,
        cause="resolution",
        confirmed=True,
        fix=fix,
        evidence=(*finding.evidence, evidence),
        values=values,
    )


def _best_value(reference: Reference, shares: Mapping[str, float]) -> list[str]:
    sizes = {name: sum(each.numel() for each in reference.skeleton(name).parameters()) for name in shares}
    room, kept = _BUDGET * sum(sizes.values()), set()
    for name in sorted(shares, key=lambda name: -shares[name] / sizes[name]):
        if sizes[name] <= room and shares[name] > 0:
            kept.add(name)
            room -= sizes[name]
    return [name for name in shares if name in kept]


def _module_shares(simulation: _Simulation) -> dict[str, float]:
    """For each matrix of the layers, the KL's gradient along its rounding error: one backward pass, a layer at a
    time, in place of a forward pass for each."""
    reference, tweaks, tokens = simulation.reference, simulation.weights, range(len(simulation.ids))
    tables = reference.rotary.tables(np.array(tokens))

    def forward(name: str, stage: nn.Module, rows: Tensor) -> Tensor:
        if name not in reference.layers:
            return torch.as_tensor(stage(rows))
        mask = causal_mask(tokens, np.zeros(len(tokens), int), 0, reference.windows[reference.layers.index(name)])
        return layer_forward(stage, rows, *tables, mask, None)[0]

    names, inputs = (
        [reference.embedding, *reference.layers, reference.final_norm, reference.head],
        [torch.tensor([simulation.ids], device=reference.device)],
    )
    for name in names:
        with reference.stage(name, tweaks) as stage:
            inputs.append(forward(name, stage, inputs[-1]))
    gradient = (inputs.pop().softmax(-1) - torch.from_numpy(simulation.exact).to(reference.device).softmax(-1)) / len(
        tokens
    )
    shares: dict[str, float] = {}
    for name, rows in zip(names[:0:-1], inputs[:0:-1], strict=True):
        with reference.stage(name, tweaks) as stage, torch.enable_grad():
            linear = {
                path: each
                for path, each in stage.named_modules(prefix=name)
                if isinstance(each, nn.Linear) and name in reference.layers
            }
            for module in linear.values():
                module.weight = nn.Parameter(module.weight)
            leaves = [rows.detach().requires_grad_(), *(module.weight for module in linear.values())]
            gradient, *slopes = torch.autograd.grad(forward(name, stage, leaves[0]), leaves, gradient)
        errors = {
            path: module.weight.detach() - torch.from_numpy(reference.weight(f"{path}.weight")).to(reference.device)
            for path, module in linear.items()
        }
        shares = {
            path: float((error * slope).sum()) for (path, error), slope in zip(errors.items(), slopes, strict=True)
        } | shares
    return shares
