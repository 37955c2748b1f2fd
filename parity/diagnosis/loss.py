"""Loss with no fault: when it is a finding, and what to say about it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from context_bins.findings import Finding
from parity import policy
from parity.causes.registry import catalogue
from parity.causes.symptoms.loss import Loss
from parity.compare.comparison import Comparison, SequenceChecks
from parity.compare.outputs.quantized_weights import GraphsOwnWeights, RoundedWeights
from parity.locate.clipping import find_clipping
from parity.locate.loss_ranking import Simulation
from parity.reference.model import Patch
from parity.report.coverage import Gap
from parity.report.data import Recovery
from qnn_runner.tokenizer import load_tokenizer, sample_prose

_RANKING_TOKENS = 256  # a short run alone would make the advice fit only that run


@dataclass(frozen=True)
class Losses:
    findings: Sequence[Finding] = ()
    notes: Sequence[Finding] = ()
    gaps: Sequence[Gap] = ()
    ranking: Sequence[Recovery] = ()


def assess_loss(comparison: Comparison, max_kl: float) -> Losses:
    """Of a trace with no fault. With one, wrong values leave their ranges as a matter of course."""
    if not comparison.conversations:
        return Losses()
    worst = max(comparison.conversations, key=lambda checked: checked.kl)
    clipping = next(filter(None, map(_first_clipping, comparison.conversations)), None)
    if clipping and (worst.kl > max_kl or clipping.values["loss"] > policy.GRAVE_CLIPPING):
        return Losses([clipping])
    if worst.kl <= max_kl:
        return Losses(notes=[clipping] if clipping else [])
    return _too_far(comparison, worst, max_kl)


def _first_clipping(checked: SequenceChecks) -> Finding | None:
    for check in (check for check in checked.checks if check.view.graph.exit.encoding):
        shard = checked.shards[check.view.graph.shard - 1]
        for call in find_clipping(check, shard, checked.targets.simulates):
            if explanation := catalogue().explain(call).best:
                graph = call.graph
                layers = (graph.layers[0], graph.layers[-1]) if graph.layers else None
                return explanation.at(
                    Finding("", step=call.step.index, graph=graph.kind, shard=graph.shard, layers=layers)
                )
    return None


def _too_far(comparison: Comparison, checked: SequenceChecks, max_kl: float) -> Losses:
    """The KL is put down to precision where a simulation gives it, or every shard was cleared of faults."""
    precision, kl = checked.targets.precision, checked.kl
    finding = Finding(
        f"No fault was found, but the mean KL from PyTorch is {kl:.3g}, over the limit of {max_kl:g}.",
        "quantization",
        fix=f"{precision}, or the encoding of the inputs and outputs, is too coarse for this model: use more bits.",
        values={"kl": kl},
    )
    every_shard_is_cleared = len(checked.checks) == len(checked.shards)
    ranking: Sequence[Recovery] = ()
    if precision.weight_bits:
        loss = Loss(kl, precision.weight_bits, _simulation(comparison, checked, precision.weight_bits))
        ranking = loss.simulation.ranking
        if explanation := catalogue().explain(loss).best:
            if not every_shard_is_cleared:
                explanation = explanation.in_doubt("Not every shard could be checked, so a fault may add to it.")
            explanation = replace(explanation, message=f"{finding.message} {explanation.message}")
            return Losses([explanation.at(finding)], ranking=ranking)
        finding = replace(finding, evidence=(loss.evidence, "That is too little to account for the loss."))
    if every_shard_is_cleared and _precision_could_give(comparison, checked):
        return Losses([finding], ranking=ranking)
    message = f"The logits are far from PyTorch's (mean KL {kl:.3g}), and nothing that could be checked says why."
    return Losses(gaps=[Gap(message, "Dump every shard's inputs and outputs, from step 0 on.")])


def _precision_could_give(comparison: Comparison, checked: SequenceChecks) -> bool:
    has_coarse_edges = any(graph.exit.dtype != "float32" for graph in comparison.history.bundle.graphs)
    return has_coarse_edges or str(checked.targets.precision) != "float32" or checked.kl <= policy.FLOAT32_KL


def _simulation(comparison: Comparison, checked: SequenceChecks, bits: int) -> Simulation:
    bundle, reference = comparison.history.bundle, comparison.history.reference
    own: list[Patch] = [each for check in checked.checks for each in check.base if isinstance(each, GraphsOwnWeights)]
    conversation, tokenizer = checked.sequence.conversation, load_tokenizer(bundle)
    fed = conversation.ids[conversation.main_line[: _RANKING_TOKENS // 2]].tolist()
    prose = tokenizer.encode(sample_prose(), add_special=False) if tokenizer else []
    ids = [*fed, *prose][:_RANKING_TOKENS]
    return Simulation(reference, bundle.pipelines[0].graphs, own or [RoundedWeights(reference, bits)], ids)
