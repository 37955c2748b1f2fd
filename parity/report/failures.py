"""What comes after the table only adds to a verdict that stands. So an error there costs a note, never the report."""

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from context_bins.findings import Finding

TRACEBACKS = "traceback.txt"  # beside report.json


@contextmanager
def noting_failure(stage: str, notes: list[Finding]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A stage meets models and graphs that it was not written for.
        notes.append(failure_note(stage, error))


def failure_note(stage: str, error: Exception) -> Finding:
    return Finding(
        f"{stage} could not be run: {error!r:.200}.",
        fix=f"The verdict does not depend on it. Please report it, with {TRACEBACKS} from the report's folder.",
        values={"traceback": "".join(traceback.format_exception(error))},
    )


def tracebacks_in(notes: Sequence[Finding]) -> str:
    return "\n".join(note.values["traceback"] for note in notes if "traceback" in note.values)
