"""Shards run in the wrong order, or one left out."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from context_bins.contract.graphs import Graph
from context_bins.system.words import numbered
from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.genie import FewerLayers
from parity.causes.symptoms.host import UnseenHost, supposing
from parity.causes.symptoms.inputs import WrongHidden
from parity.causes.symptoms.outputs import WrongOutputs
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.tolerance import differs
from parity.compare.logits.hosts import (
    FaultyHost,
)

if TYPE_CHECKING:
    from torch import nn

    from parity.reference.model import Reference


@explains(WrongHidden, "shard-order", "host")
def another_cut(symptom: WrongHidden) -> Iterator[Explanation]:
    shard, count = symptom.view.graph.shard, len(symptom.shards)

    def comes_from(giver: int, mismatch: Mismatch) -> bool:
        handover = symptom.handover(mismatch, giver)
        return handover is not None and not differs(handover.fed, handover.sent, handover.spec).any()

    for giver in set(range(1, count + 1)) - {shard - 1, shard}:
        if proof := symptom.prove_each("It is exactly that shard's output", partial(comes_from, giver)):
            yield Explanation(
                f"Shard {shard} is fed the hidden state of shard {giver}, not that of shard {shard - 1}.",
                f"Run all {count} shards, in the order of their numbers. As text, 10 sorts before 2.",
                proof,
                {"fed_from": giver},
            )


@explains(WrongOutputs, "shard-order", "host", order=0)
def another_shards_layers(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Where layer numbers start again in each shard, two files can be exchanged and still load."""
    graph, names = symptom.found.graph, symptom.reference.layers
    if symptom.found.tap.layer != graph.layers.start:
        return
    for other in symptom.found.step.pipeline.graphs:
        if other is graph or _outline(other) != _outline(graph):
            continue
        donors = {names[own]: names[theirs] for own, theirs in zip(graph.layers, other.layers, strict=True)}
        patch = partial(_borrow_weights, symptom.reference, donors)
        if proof := symptom.prove(patch):
            message = f"What ran as shard {graph.shard} holds the layers of shard {other.shard}."
            yield Explanation(message, "Load and number the files in the order of their layers.", proof, patch=patch)


def _outline(graph: Graph) -> tuple[int, bool, bool]:
    return len(graph.layers), graph.embeds, graph.predicts


def _borrow_weights(
    reference: "Reference", donors: Mapping[str, str], name: str, stage: "nn.Module", _: ExitStack
) -> None:
    if name in donors:
        with reference.stage(donors[name]) as donor:
            stage.load_state_dict(donor.state_dict(), assign=True)


@explains(FewerLayers, "shard-order", "host")
def left_out_by_genie(symptom: FewerLayers) -> Iterator[Explanation]:
    lacking = symptom.lacking
    shards = [shard for shard, layers in symptom.shards.items() if layers and layers[0] in lacking]
    proof = prove(
        f"The state has {len(lacking)} layer(s) fewer than the bundle, and is right up to where that shard begins.",
        mistake_fits=[layer for shard in shards for layer in symptom.shards[shard]] == list(lacking),
        healthy_fits=not lacking,
    )
    if proof:
        message = f"Genie ran without {numbered('shard', shards)}, and so without {numbered('layer', lacking)}."
        yield Explanation(message, "Load every part.", proof, {"missing": shards}, shard=shards[0])


@explains(UnseenHost, "shard-order", "host")
def behind_the_logits(host: UnseenHost) -> Iterator[Explanation]:
    """Only the shards between the first and the last can change places, or be left out, and still run."""
    right = list(range(1, len(host.graphs) + 1))
    orders = [sorted(right[:-1], key=str) + right[-1:]]
    for at in range(1, len(right) - 1):
        orders.append(right[:at] + right[at + 1 :])
        if at + 2 < len(right):
            orders.append([*right[:at], right[at + 1], right[at], *right[at + 2 :]])
    for order in (order for order in orders if order != right):
        first = next(ran for ran, due in zip(order, right, strict=False) if ran != due)
        message = f"The shards run in the order {order}."
        fix = f"Run all {len(right)} shards, in the order of their numbers."
        yield supposing(FaultyHost(order=tuple(order)), message, fix, values={"order": order}, shard=first)
