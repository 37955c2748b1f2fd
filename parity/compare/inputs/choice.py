"""Was the token after a prompt chosen from the right row of logits? A host may sample, so doubt is no finding."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.logits import log_softmax
from parity import policy
from parity.compare.inputs.mismatch import Mismatch
from parity.compare.inputs.sampling import MISTAKES_TRIED
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from qnn_runner.feeds import Step


@dataclass(frozen=True)
class OtherRow:
    """A row of logits whose top token is the one that was chosen."""

    row: int
    chance: float  # that sampling from the right row gives such a token

    @property
    def may_be_sampled(self) -> bool:
        return self.chance * MISTAKES_TRIED >= policy.FALSE_ALARM_RATE


def check_choice(view: ShardView) -> Iterator[Mismatch]:
    for step in _prompt_ends(view):
        graph, last = view.call(step).graph, step.rows[-1]
        if graph.exit_rows < graph.width and last < graph.width - 1:
            problem = f"is given for row {graph.width - 1} only, which is padding"
            yield Mismatch("logits", view, step, graph.exit.name, problem)
        other = other_row(view, step)
        if other and not other.may_be_sampled:
            token = view.conversation.ids[step.tokens.stop]
            problem = f"has token {token} at the top of row {other.row}, not of row {last}"
            yield Mismatch("logits", view, step, graph.exit.name, problem)


def _prompt_ends(view: ShardView) -> Iterator[Step]:
    """The steps of a dump that end a prompt, where both the logits and the next token are known."""
    conversation = view.conversation
    for step, following in pairwise(conversation.steps):
        call = conversation.calls.get((step.index, view.graph.shard))
        if call is None or call.rows is not None or call.graph.exit.name not in call.outputs:
            continue
        follows_the_last_row = conversation.link(following).parent == step.tokens[-1] == following.start - 1
        is_decoded = step.pipeline.width > following.pipeline.width == 1
        if is_decoded and follows_the_last_row and conversation.ids[following.start] != UNKNOWN:
            yield step


def other_row(view: ShardView, step: Step) -> OtherRow | None:
    call, last = view.call(step), step.rows[-1]
    graph = call.graph
    if graph.exit_rows < graph.width:
        return None
    logits: Array = graph.exit.decode(call.outputs[graph.exit.name]).reshape(graph.width, -1)
    pad_rows = set(range(graph.width)) - set(step.rows)
    mistakable = sorted((pad_rows | {0, last - 1}) - {last, -1})
    tops = {int(logits[row].argmax()): row for row in mistakable}
    suspects = [token for token in tops if logits[last, token] < logits[last].max()]
    chosen = view.conversation.ids[step.tokens.stop]
    return OtherRow(tops[chosen], _chance(view, step.tokens[-1], suspects)) if chosen in suspects else None


def _chance(view: ShardView, at: int, suspects: list[int]) -> float:
    """That a sampler picks one of the suspects and, if the host did so, the top token at every later step."""
    ids = view.conversation.ids

    def chance(temperature: float) -> float:
        return float(np.exp(log_softmax(view.exit[at] / temperature)[suspects]).sum())

    greedy = 1.0
    for token in range(at + 1, len(ids) - 1):
        if ids[token + 1] == UNKNOWN or not view.exit_known[token]:
            break
        if (
            view.conversation.step_of(token + 1).pipeline.width > 1
            or view.conversation.lineage.parents[token + 1] != token
        ):
            break
        if view.exit[token, ids[token + 1]] < view.exit[token].max():
            return max(map(chance, policy.ORDINARY_TEMPERATURES))
        greedy *= np.exp(log_softmax(view.exit[token]).max())
    return chance(1) * greedy
