"""How every judging command ends: its exit status and its JUnit file, both from the table."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

if TYPE_CHECKING:
    from context_bins import Finding
    from context_bins.results.table import Table

JUNIT_FLAG = "--junit"
Junit = Annotated[Path | None, Option(JUNIT_FLAG, metavar="FILE", help="Also write the result as JUnit XML.")]


@dataclass(frozen=True)
class Ending:
    command: str
    junit: Path | None

    def protect(self, inputs: Sequence[Path]) -> None:
        """Refuse a JUnit file in one of these folders."""
        from context_bins.system.output import check_output_file

        if self.junit:
            check_output_file(self.junit, inputs)

    def finish(self, table: "Table", findings: Sequence["Finding"]) -> NoReturn:
        from context_bins.results.junit import junit_xml
        from context_bins.system.output import write_output_file

        if self.junit:
            write_output_file(self.junit, junit_xml(self.command, table, findings))
        raise Exit(table.exit_status)


@contextmanager
def ending(command: str, junit: Path | None, inputs: Sequence[Path | str | None]) -> Iterator[Ending]:
    """`inputs` are those that the arguments name. A job that cannot be done leaves its error in the JUnit file."""
    from context_bins.results.junit import junit_error
    from context_bins.system.output import RefusedOutput, write_output_file

    end = Ending(command, junit)
    end.protect([Path(each) for each in inputs if each and Path(each).exists()])
    try:
        yield end
    except Exit:
        raise
    except Exception as error:
        if junit and not (isinstance(error, RefusedOutput) and error.path == junit):
            write_output_file(junit, junit_error(command, str(error) or repr(error)))
        raise


def withdraw_earlier_result(arguments: Sequence[str]) -> None:
    """Before the arguments are even parsed. However this run ends, the last one's result must not stand for it."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    if JUNIT_FLAG not in words[:-1]:
        return
    from context_bins.results.junit import junit_error
    from context_bins.system.output import is_our_file, write_output_file

    path = Path(words[words.index(JUNIT_FLAG) + 1])
    others = [word for flag, word in pairwise(words) if flag not in ("-o", "--out", "-p", "--prompt")]
    inputs = [Path(word) for word in others if os.path.isdir(word)]  # noqa: PTH112  Text can be too long for a Path.
    if is_our_file(path) and not any(path.resolve().is_relative_to(folder.resolve()) for folder in inputs):
        write_output_file(path, junit_error(words[0], "The run has not ended in a verdict. See what it printed."))
