"""Was the token after a prompt chosen from the right row of logits? A host may sample, so doubt is no finding."""

from collections.abc import Iterator

import numpy as np

from parity.inputs import Mismatch
from parity.measure import log_softmax
from parity.timeline import UNKNOWN
from parity.view import ShardView

_TAIL = 1e-3  # the share of the probability that lies with tokens as unlikely as this one
_BY_CHANCE = np.log(1e-4)


def check_choice(view: ShardView) -> Iterator[Mismatch]:
    steps, ids = view.conversation.steps, view.conversation.ids
    for step, call in view.calls():
        graph, following = call.graph, next((each for each in steps if each.index == step.index + 1), None)
        ends_prompt = graph.width > 1 and following is not None and following.pipeline.width == 1
        if (
            not (ends_prompt and call.rows is None and graph.exit.name in call.outputs)
            or (token := ids[step.tokens.stop]) == UNKNOWN
        ):
            continue
        logits, last = graph.exit.decode(call.outputs[graph.exit.name]).reshape(graph.exit_rows, -1), step.rows[-1]
        if graph.exit_rows < graph.width:
            if last < graph.width - 1:
                yield Mismatch(
                    "logits", view, step, graph.exit.name, f"is given for row {graph.width - 1} only, which is padding"
                )
            continue
        mistakable = {*range(graph.width)} - {*step.rows} | {0, last - 1}
        rows = [row for row in sorted(mistakable - {last, -1}) if logits[row, token] == logits[row].max()]
        if rows and logits[last, token] < logits[last].max() and _is_not_sampled(view, step.tokens[-1]):
            yield Mismatch(
                "logits",
                view,
                step,
                graph.exit.name,
                f"has token {token} at the top of row {rows[-1]}, not of row {last}",
            )


def _is_not_sampled(view: ShardView, at: int) -> bool:
    """A sampler would hardly pick this token; or it would hardly pick the top one at every later step."""
    ids, chance = view.conversation.ids, 0.0
    right = log_softmax(view.exit[at])
    if np.exp(right[right <= right[ids[at + 1]]]).sum() < _TAIL:
        return True
    for token in range(at + 1, len(ids) - 1):
        if view.conversation.step_of(token + 1).pipeline.width > 1 or not view.exit_known[token]:
            break
        if view.exit[token, ids[token + 1]] < view.exit[token].max():
            return False
        chance += log_softmax(view.exit[token]).max()
    return bool(chance + right[ids[at + 1]] < _BY_CHANCE and chance < _BY_CHANCE / 4)
