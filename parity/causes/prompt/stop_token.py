"""Generation that goes on after the model has ended its turn."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.prompt import Answer


@explains(Answer, "stop-token", "prompt")
def went_on(answer: Answer) -> Iterator[Explanation]:
    stops = [index for index, token in enumerate(answer.ids) if token in answer.stop_ids]
    if not stops:
        return
    at, following = stops[0], len(answer.ids) - stops[0] - 1
    proof = prove(f"{following} more token(s) follow it.", mistake_fits=following > 0, healthy_fits=following == 0)
    if proof:
        message = f"The model ended its turn with token {answer.ids[at]} after {at} tokens, and generation went on."
        yield Explanation(
            message, f"Stop at any of {sorted(answer.stop_ids)}.", proof, {"stop_ids": sorted(answer.stop_ids)}
        )
