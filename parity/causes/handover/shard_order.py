"""Shards run in the wrong order, or one left out."""

from collections.abc import Iterator
from contextlib import ExitStack

from torch import nn

from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.inputs import WrongHidden
from parity.causes.symptoms.outputs import WrongOutputs
from parity.compare.inputs.entries import differs


@explains(WrongHidden, "shard-order")
def another_cut(symptom: WrongHidden) -> Iterator[Explanation]:
    shard, count = symptom.view.graph.shard, len(symptom.shards)
    for giver in set(range(1, count + 1)) - {shard - 1, shard}:
        handed = [symptom.handed_over(mismatch, giver) for mismatch in symptom.sample]
        if all(each is not None and not differs(*each).any() for each in handed):
            yield Explanation(
                f"Shard {shard} is fed the hidden state of shard {giver}, not that of shard {shard - 1}.",
                f"Run all {count} shards, in the order of their numbers. As text, 10 sorts before 2.",
                Proof(f"It is exactly that shard's output in {symptom.sample_in_words}."),
                {"fed_from": giver},
            )


@explains(WrongOutputs, "shard-order", order=0)
def another_shards_layers(symptom: WrongOutputs) -> Iterator[Explanation]:
    """Where layer numbers start again in each shard, two files can be exchanged and still load."""
    graph, reference = symptom.found.graph, symptom.reference
    for other in symptom.found.step.pipeline.graphs if symptom.found.tap.layer == graph.layers.start else ():
        if (
            other is graph
            or len(other.layers) != len(graph.layers)
            or (other.embeds, other.predicts) != (graph.embeds, graph.predicts)
        ):
            continue
        names = {reference.layers[a]: reference.layers[b] for a, b in zip(graph.layers, other.layers, strict=True)}

        def tweak(name: str, stage: nn.Module, _: ExitStack, names: dict[str, str] = names) -> None:
            if name in names:
                with reference.stage(names[name]) as donor:
                    stage.load_state_dict(donor.state_dict(), assign=True)

        if proof := symptom.prove(tweak):
            message = f"What ran as shard {graph.shard} holds the layers of shard {other.shard}."
            yield Explanation(message, "Load and number the files in the order of their layers.", proof, tweak=tweak)
