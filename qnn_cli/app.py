"""The list of commands, and how they end. Commands import what they need when they run, so --help is quick."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from qnn_cli import caching, checking, devices, making, mending, running
from qnn_cli.verdicts import withdraw_earlier_result

app = typer.Typer(
    help="Run sharded LLMs for Snapdragon NPUs, diff them against PyTorch, and find where and why they differ.",
    epilog="Exit status: 0 done or match, 1 any other verdict, 2 could not do the job.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    making.export,
    making.split,
    making.compile,
    checking.inspect,
    running.run,
    running.bench,
    running.header,
    checking.parity,
    mending.fix,
    mending.compare,
    checking.diff,
    checking.eval,
    checking.audit,
):
    app.command()(command)
app.add_typer(devices.app, name="device")
app.add_typer(caching.app, name="cache")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"qnn-runner {version('qnn-runner')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # Libraries draw their own bars even into a log file.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(int(not sys.stderr.isatty())))
    # Idle threads of numpy's BLAS spin on the cores that PyTorch needs, and huge pages spare PyTorch many page faults.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # torch and transformers make a million objects, and searching them for cycles, now and at exit, takes seconds.
    gc.set_threshold(100_000)
    # The shards run beside those imports, and each of their many small steps would wait 5 ms for its turn.
    sys.setswitchinterval(0.0005)
    atexit.register(gc.freeze)
    usual = signal.signal(signal.SIGTERM, _stop)
    try:
        arguments = sys.argv[1:] if arguments is None else arguments
        withdraw_earlier_result(arguments)
        app(_with_repeated_flag(arguments, "--keep-8bit"), prog_name="qnn-runner", obj=arguments)
    except Exception as error:
        if os.environ.get("QNN_RUNNER_DEBUG"):
            raise
        _fail(error)
    finally:
        signal.signal(signal.SIGTERM, usual)
    sys.exit(0)


def _stop(number: int, _: object) -> NoReturn:
    """As an exception, so that children are stopped and unfinished output is removed."""
    sys.exit(128 + number)


def _with_repeated_flag(arguments: Sequence[str], flag: str) -> list[str]:
    """`--flag a b` -> `--flag a --flag b`, since an option cannot take any number of values."""
    words: list[str] = []
    for word in arguments:
        words += [flag, word] if words[-2:-1] == [flag] and not word.startswith("-") else [word]
    return words


def _fail(error: Exception) -> NoReturn:
    from context_bins import QnnRunnerError
    from qnn_cli.terminal import warn

    if isinstance(error, QnnRunnerError):
        warn(f"error: {error}")
    elif isinstance(error, MemoryError):
        warn("error: The memory ran out. Use a shorter prompt or context, or set QNN_RUNNER_MEMORY_GB to what is free.")
    elif isinstance(error, OSError):
        warn(f"error: {error}. Check the path, its permissions and the free space.")
    else:
        warn(f"error: a bug in qnn-runner: {error!r}. Run again with QNN_RUNNER_DEBUG=1 and report the traceback.")
    sys.exit(2)
