"""An answer that is cut off by a cap or by the context."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.prompt import Ending


@explains(Ending, "length-limit", "prompt")
def cut_off(ending: Ending) -> Iterator[Explanation]:
    if proof := prove(ending.evidence, mistake_fits=not ending.model_was_done, healthy_fits=ending.model_was_done):
        yield Explanation(ending.message, ending.fix, proof)
