"""Was the token after a prompt chosen from the right row of logits? A host may sample, so doubt is no finding."""

from collections.abc import Iterator

import numpy as np

from parity.compare.inputs.entries import Mismatch
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from parity.measure import log_softmax

_BY_CHANCE = 1e-3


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
        mistakable = sorted(({*range(graph.width)} - {*step.rows} | {0, last - 1}) - {last, -1})
        tops = {
            int(logits[row].argmax()): row
            for row in mistakable
            if logits[last, logits[row].argmax()] < logits[last].max()
        }
        if token in tops and _chance(view, step.tokens[-1], list(tops)) < _BY_CHANCE:
            problem = f"has token {token} at the top of row {tops[token]}, not of row {last}"
            yield Mismatch("logits", view, step, graph.exit.name, problem)


def _chance(view: ShardView, at: int, suspects: list[int]) -> float:
    """That a sampler picks one of the suspects and, if the host did so, the top token at every later step."""
    ids, chance = view.conversation.ids, float(np.exp(log_softmax(view.exit[at])[suspects]).sum())
    greedy = 1.0
    for token in range(at + 1, len(ids) - 1):
        if view.conversation.step_of(token + 1).pipeline.width > 1 or not view.exit_known[token]:
            break
        if view.exit[token, ids[token + 1]] < view.exit[token].max():
            return 100 * chance  # it does sample, perhaps at a high temperature
        greedy *= np.exp(log_softmax(view.exit[token]).max())
    return chance * greedy
