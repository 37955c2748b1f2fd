"""A wrong RoPE base."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from context_bins.contract.tensors import Array
from context_bins.model.settings import Rope, model_settings
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.causes.symptoms.positions import WrongPositions
from parity.reference.model import Tweak
from parity.reference.rotary import Rotary, nearest_positions

_STARTS = np.geomspace(10, 1e9, 25)


@explains(WrongPositions, "rope-theta")
def in_the_tables(symptom: WrongPositions) -> Iterator[Explanation]:
    wanted = symptom.rope
    for rope in dict.fromkeys((wanted, Rope(wanted.rope_theta))):  # a host with the wrong base may lack the scaling too

        def residual(theta: float, rope: Rope = rope) -> Array:
            return symptom.frequency_residual(replace(rope, rope_theta=theta))

        theta = tidiest(fit_positive(residual, _STARTS), residual)
        unscaled = rope.rope_type != wanted.rope_type
        tables = symptom.tables_of(replace(rope, rope_theta=theta))
        if theta != wanted.rope_theta and (proof := symptom.prove(tables, 1 + unscaled)):
            scaling = f" They also lack its {wanted.scaling_in_words}." * unscaled
            yield Explanation(
                f"The cos and sin tables use RoPE theta {theta:.7g}, and the model's is "
                f"{wanted.rope_theta:.10g}.{scaling}",
                f"Set RoPE theta to {wanted.rope_theta:.10g} (`rope-theta` in a Genie config).",
                proof,
                {"theta": theta, "model_theta": wanted.rope_theta},
            )


@explains(WrongOutputs, "rope-theta", "graph")
def in_the_graph(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.found.graph.positions:
        yield from _behind_the_keys(symptom, "The graph computes RoPE with", "Export again with")


@explains(WrongOutputs, "rope-theta")
def in_unseen_tables(symptom: WrongOutputs) -> Iterator[Explanation]:
    cos = symptom.found.graph.cos
    if cos and cos.name not in symptom.found.check.view.call(symptom.found.step).inputs:
        yield from _behind_the_keys(symptom, "The tables, which are not in the dump, must use", "Compute them with")


def _behind_the_keys(symptom: WrongOutputs, subject: str, remedy: str) -> Iterator[Explanation]:
    wanted, model = model_settings(symptom.reference.checkpoint.folder).rope or Rope(), symptom.reference.rotary
    context = symptom.found.graph.context

    def with_theta(theta: float) -> Tweak:
        other = Rotary(replace(wanted, rope_theta=theta).frequencies(len(model.frequencies), context), model.amplitude)

        def swap_tables(_: nn.Module, __: Any, arguments: dict[str, Any]) -> None:
            cos, sin = (
                table[0, :, : len(model.frequencies)].numpy(force=True) for table in arguments["position_embeddings"]
            )
            tables = other.tables(nearest_positions(model.tables, cos, sin, context)[0])
            arguments["position_embeddings"] = tuple(
                torch.from_numpy(np.tile(table, 2))[None].to(symptom.reference.device) for table in tables
            )

        def tweak(name: str, stage: nn.Module, _: ExitStack) -> None:
            if name in symptom.reference.layers:
                stage.register_forward_pre_hook(swap_tables, with_kwargs=True)

        return tweak

    if symptom.found.tap.kind != "value" and (fitted := symptom.fit(with_theta, _STARTS)):
        theta, proof = fitted
        message = f"{subject} theta {theta:.5g}, and the model's is {wanted.rope_theta:.10g}."
        values = {"theta": theta, "model_theta": wanted.rope_theta}
        yield Explanation(message, f"{remedy} theta {wanted.rope_theta:.10g}.", proof, values, tweak=with_theta(theta))
