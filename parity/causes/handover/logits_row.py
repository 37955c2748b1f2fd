"""The next token taken from the logits of another row."""

from collections.abc import Iterator

from parity.causes.registry import Explanation, Proof, explains
from parity.causes.symptoms.inputs import WrongToken


@explains(WrongToken, "logits-row")
def wrong_row(symptom: WrongToken) -> Iterator[Explanation]:
    """Only a token that sampling cannot account for is reported, so that check is this cause's test."""
    last, graph = symptom.first.step.rows[-1], symptom.call.graph
    fix = (
        f"Take the logits of the last real token, row {last}." if graph.exit_rows > 1 else "Pad the prompt on the left."
    )
    message = f"The first token was chosen from the logits of another row than the last real token's, row {last}."
    yield Explanation(message, fix, Proof(f"`{symptom.first.tensor}` {symptom.first.problem}."))
