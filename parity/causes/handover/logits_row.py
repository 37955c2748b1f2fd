"""The next token taken from the logits of another row."""

from collections.abc import Iterator

from parity.causes.explanation import Explanation
from parity.causes.proof import prove
from parity.causes.registry import explains
from parity.causes.symptoms.inputs import WrongToken
from parity.compare.inputs.choice import other_row


@explains(WrongToken, "logits-row", "host")
def wrong_row(symptom: WrongToken) -> Iterator[Explanation]:
    step, graph = symptom.first.step, symptom.call.graph
    evidence, last = f"`{symptom.first.tensor}` {symptom.first.problem}.", step.rows[-1]
    if graph.exit_rows == 1:
        fix = "Pad the prompt on the left."
        proof = symptom.prove(evidence, graph.width - 1 not in step.rows)
    else:
        fix = f"Take the logits of the last real token, row {last}."
        other = other_row(symptom.view, step)
        may_be_sampled = other is None or other.may_be_sampled
        proof = prove(evidence, mistake_fits=other is not None, healthy_fits=may_be_sampled)
    if proof:
        message = f"The first token was chosen from the logits of another row than the last real token's, row {last}."
        yield Explanation(message, fix, proof)
