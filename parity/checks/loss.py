"""Loss with no fault: values that are cut off, and the distance from PyTorch."""

from collections.abc import Mapping
from dataclasses import replace

from context_bins.bundles.makers import maker_of
from context_bins.findings import Finding
from context_bins.results.table import Row, Subject
from context_bins.system.progress import track
from parity import policy
from parity.causes.registry import catalogue
from parity.causes.symptoms.loss import Loss
from parity.checks.result import CheckResult
from parity.compare.comparison import Comparison, ConversationResult
from parity.compare.outputs.quantized_weights import GraphsOwnWeights, RoundedWeights
from parity.locate.clipping import find_clipping
from parity.locate.coarse_steps import CoarseSteps
from parity.locate.loss_ranking import Simulation
from parity.reference.model import Patch
from qnn_runner.tokenizer import load_tokenizer, sample_prose

MEAN_KL, CLIPPING = Subject("loss", "in mean KL"), Subject("loss", "by clipping")
_RANKING_TOKENS = 256  # a short run alone would make the advice fit only that run


def measure_loss(comparison: Comparison) -> Loss | None:
    """Of the conversation that drifts furthest. None if there are no logits to tell by."""
    with_logits = [checked for checked in comparison.conversations if checked.drift.logits]
    if not with_logits:
        return None
    checked = max(with_logits, key=lambda each: each.kl)
    precision, graphs = checked.targets.precision, comparison.history.bundle.graphs
    is_exact = str(precision) == "float32" and all(graph.exit.dtype == "float32" for graph in graphs)
    simulation, history = _simulation(comparison, checked, precision.weight_bits or 8), comparison.history
    return Loss(
        kl=checked.kl,
        precision=precision,
        is_too_large_for_it=is_exact and checked.kl > policy.FLOAT32_KL,
        every_shard_is_cleared=len(checked.checks) == len(checked.shards),
        maker=maker_of(comparison.history.bundle),
        simulation=simulation,
        coarse=CoarseSteps(history.bundle, history.reference, simulation.ids, history.trace),
    )


def check_kl(loss: Loss, max_kl: float) -> Row:
    """Too large a KL counts as loss only where every shard was cleared of faults, or a simulation gives it."""
    is_explained = loss.every_shard_is_cleared and not loss.is_too_large_for_it
    if loss.kl <= max_kl or is_explained or loss.is_simulated:
        return Row.measured(MEAN_KL, loss.kl, max_kl)
    message = f"The logits are far from PyTorch's (mean KL {loss.kl:.3g}), and nothing that could be checked says why."
    return Row.blocked(MEAN_KL, message, "Dump every shard's inputs and outputs, from step 0 on.")


def check_clipping(comparisons: Mapping[str, Comparison], is_too_far: bool) -> CheckResult:
    """It is a finding if it is grave, or if the user's own run, which comes first, `is_too_far` from PyTorch."""
    notes: list[Finding] = []
    for run, comparison in comparisons.items():
        clipping = next(filter(None, map(_first_clipping, comparison.conversations)), None)
        if clipping and ((is_too_far and not run) or clipping.values["loss"] > policy.GRAVE_CLIPPING):
            return CheckResult([Row.with_findings(CLIPPING, [seen_in(run, clipping)])])
        if clipping and not run:
            notes.append(clipping)
    return CheckResult([Row(CLIPPING, "passed")], notes)


def seen_in(run: str, finding: Finding) -> Finding:
    """The user's own run has no name."""
    return replace(finding, evidence=(f"Seen in the run with {run}.", *finding.evidence)) if run else finding


def _first_clipping(checked: ConversationResult) -> Finding | None:
    for check in track([each for each in checked.checks if each.view.graph.exit.encoding], "Looking for clipping"):
        shard = checked.shards[check.view.graph.shard - 1]
        for call in find_clipping(check, shard, checked.targets.simulates):
            if explanation := catalogue().explain(call).best:
                graph = call.graph
                layers = (graph.layers[0], graph.layers[-1]) if graph.layers else None
                place = Finding("", step=call.step.index, graph=graph.kind, shard=graph.shard, layers=layers)
                return explanation.at(place)
    return None


def _simulation(comparison: Comparison, checked: ConversationResult, bits: int) -> Simulation:
    bundle, reference = comparison.history.bundle, comparison.history.reference
    own: list[Patch] = [each for check in checked.checks for each in check.base if isinstance(each, GraphsOwnWeights)]
    conversation, tokenizer = checked.sequence.conversation, load_tokenizer(bundle)
    fed = conversation.ids[conversation.main_line[: _RANKING_TOKENS // 2]].tolist()
    prose = tokenizer.encode(sample_prose(), add_special=False) if tokenizer else []
    ids = [*fed, *prose][:_RANKING_TOKENS]
    weights = own if all(graph.source and not graph.source.arithmetic.unread for graph in bundle.graphs) else []
    weights = weights or [RoundedWeights(reference, bits), *own]
    return Simulation(reference, bundle.pipelines[0].graphs, weights, ids, bundle.activation_bits)
