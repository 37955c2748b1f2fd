"""Loss with no fault: when it is a finding, and what to say about it."""

from context_bins.findings import Finding
from parity.compare.comparison import Judge, Judgement
from parity.compare.outputs.quantized_weights import GraphsOwnWeights, RoundedWeights
from parity.locate.loss_ranking import rank_loss
from parity.reference.model import Tweak
from parity.report.data import Recovery
from qnn_runner.tokenizer import load_tokenizer, sample_prose

_GRAVE_CLIPPING = 0.5  # of a token's values: a finding even where this prompt's logits get away with it
_RANKING_TOKENS = 256  # a short run alone would make the advice fit only that run


def with_loss(judge: Judge, judged: Judgement, max_kl: float) -> tuple[list[Finding], list[Finding], list[Recovery]]:
    """The findings, further notes, and the ranking of where the loss comes from."""
    faults, clipping, kl = judge.diagnosis.findings, judged.clipping, judged.logits.kl if judged.logits else 0.0
    if faults:  # wrong values leave their ranges as a matter of course
        return faults, [], []
    if clipping and (kl > max_kl or clipping.values["loss"] > _GRAVE_CLIPPING):
        return [clipping], [], []
    if kl <= max_kl:
        return [], [clipping] if clipping else [], []
    if _is_unaccounted(judge, judged):
        message = f"The logits are far from PyTorch's (mean KL {kl:.3g}), and nothing that could be checked says why."
        return (
            [Finding(message, fix="Dump every shard's inputs and outputs, from step 0 on.", values={"kl": kl})],
            [],
            [],
        )
    message = f"No fault was found, but the mean KL from PyTorch is {kl:.3g}, over the limit of {max_kl:g}."
    fix = f"{judge.ladder.precision}, or the encoding of the edges, is too coarse for this model: use more bits."
    finding = Finding(message, "quantization", fix=fix, values={"kl": kl})
    if not (bits := judge.ladder.precision.weight_bits):
        return [finding], [], []
    own: list[Tweak] = [each for check in judged.checks for each in check.base if isinstance(each, GraphsOwnWeights)]
    weights = own or [RoundedWeights(judge.reference, bits)]
    finding, ranking = rank_loss(judge.reference, judge.bundle, weights, _ranking_ids(judge, judged), finding)
    return [finding], [], ranking


def _is_unaccounted(judge: Judge, judged: Judgement) -> bool:
    """Loss is only put down to precision where every shard was checked and something is coarser than float32."""
    exact = str(judge.ladder.precision) == "float32" and all(
        graph.exit.dtype == "float32" for graph in judge.bundle.graphs
    )
    return (len(judged.checks) < judge.bundle.shards and not judged.in_another_basis) or (
        exact and judged.logits is not None and judged.logits.kl > 1e-3
    )


def _ranking_ids(judge: Judge, judged: Judgement) -> list[int]:
    ids, tokenizer = judged.conversation.ids[: judged.conversation.unbroken].tolist(), load_tokenizer(judge.bundle)
    prose = tokenizer.encode(sample_prose(), add_special=False) if tokenizer else []
    return [*ids[: _RANKING_TOKENS // 2], *prose][:_RANKING_TOKENS]
