"""Commands that end in a verdict."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

from typer import Exit, Option

from qnn_cli.options import BackendFlags, BundleFlags, Json, Limit, Out, PromptFlags, grouped

if TYPE_CHECKING:
    from context_bins import Finding


def finish(findings: Sequence["Finding"]) -> NoReturn:
    raise Exit(1 if findings else 0)


@grouped
def inspect(bundle: BundleFlags, as_json: Json = False) -> None:
    """Show a bundle's shards, contract and encodings, and check it without running it."""
    from context_bins.inspection import inspect_bundle
    from qnn_cli import render
    from qnn_cli.terminal import say_json

    inspection = inspect_bundle(bundle.path, bundle.options())
    if as_json:
        say_json(inspection.to_json())
    else:
        render.show_findings(inspection.findings)
        render.show_notes(inspection.notes)
        render.show_graphs(inspection.to_json()["graphs"])
    finish(inspection.findings)


@grouped
def parity(
    bundle: BundleFlags,
    prompt: PromptFlags,
    backend: BackendFlags,
    limit: Limit = 16,
    shard: Annotated[int | None, Option(help="Check this shard alone, fed from PyTorch.")] = None,
    max_kl: Annotated[float, Option(min=0, help="Mean KL above which a run without a fault is degraded.")] = 0.2,
    out: Out = Path("parity-report"),
    as_json: Json = False,
) -> None:
    """Compare every call with PyTorch, and find where and why they first differ."""
    from context_bins.files import write_json
    from context_bins.output import staged
    from qnn_cli import render
    from qnn_cli.terminal import say, say_json

    given, opened = prompt.read(), bundle.open()
    with staged(out, "parity", [bundle.path]) as stage, backend.open(opened) as device:
        from parity.runs import DEFAULT_PROMPT, check_run

        report = check_run(
            opened,
            device,
            DEFAULT_PROMPT if given is None else given,
            limit,
            raw=prompt.raw,
            shard=shard,
            max_kl=max_kl,
        )
        write_json(stage / "report.json", report.to_json())
    if as_json:
        say_json(report.to_json())
    else:
        render.show_report(report)
        say(f"\nReport: {out / 'report.json'}")
    finish(report.findings)
