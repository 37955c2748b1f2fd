"""`fix` and `compare`: commands about a bundle and another version of it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from qnn_cli.checking import ParityFlags
from qnn_cli.options import (
    BackendFlags,
    BackendName,
    BundleFlags,
    HubFlags,
    Json,
    Limit,
    Out,
    PromptFlags,
    ReferenceDevice,
    Tolerance,
    grouped,
    usage_error,
)
from qnn_cli.verdicts import Junit, ending

if TYPE_CHECKING:
    from context_bins import Bundle
    from parity import Report
    from parity.fixing import Prompt


@grouped
def fix(
    bundle: BundleFlags,
    out: Out,
    prompt: PromptFlags,
    flags: ParityFlags,
    backend: BackendFlags,
    hub: HubFlags,
    restore_weights: Annotated[
        bool, Option("--restore-weights", help="Also overwrite weights that training could have changed.")
    ] = False,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Write a repaired copy of a bundle, keeping only the changes that measurably help."""
    from context_bins.system.output import check_output
    from qnn_cli import render
    from qnn_cli.terminal import say_json
    from qnn_runner.genie.state import is_genie_state
    from qnn_runner.templates import DEFAULT_PROMPT

    with ending("fix", junit, [*bundle.inputs, flags.dump]) as end:
        if flags.shard or flags.intermediates:
            raise usage_error(
                "`fix` judges the whole bundle and lists no tensors. Leave --shard and --intermediates out."
            )
        if flags.images:
            raise usage_error("`fix` judges its changes on text, and mends no image encoder. Leave --image out.")
        runs_genie = flags.genie or bool(
            flags.dump and is_genie_state(flags.dump) and backend.backend != BackendName.htp
        )
        own = replace(flags, dump=None, forced_tokens=False, genie=runs_genie)
        given, opened = prompt.read(), bundle.open()
        opened.require_graphs()
        inputs = [*opened.input_folders, *filter(None, [flags.dump])]
        end.protect(inputs)
        own.refuse_conflicts(opened, given is not None, backend, hub)
        check_output(out, "fix", inputs)
        dumped = flags.check(opened, None, False, backend, hub) if flags.dump else None
        if given is None and dumped and not runs_genie:
            given = dumped.prompt_ids or None

        def check(copy: "Bundle", asked: "Prompt") -> "Report":
            return own.check(
                copy, asked if isinstance(asked, str) else list(asked), prompt.raw, backend, hub, repairs=False
            )

        from parity import fix_bundle

        fixed = fix_bundle(
            opened,
            out,
            DEFAULT_PROMPT if given is None else given,
            check=check,
            seen_elsewhere=dumped.findings if dumped else (),
            soc=backend.soc,
            timeout=backend.timeout,
            restore_weights=restore_weights,
        )
        if dumped and dumped.verdict == "inconclusive":
            fixed = fixed.with_rows(row for row in dumped.table.having("unchecked") if row.gap)
        if as_json:
            say_json(fixed.to_json())
        else:
            render.show_fixed(fixed)
        end.finish(fixed.table, [each.finding for each in fixed.unmended])


@grouped
def compare(
    bundle: BundleFlags,
    other: Annotated[Path, Argument(metavar="OTHER_BUNDLE", help="Another build of the same model.")],
    prompt: PromptFlags,
    backend: BackendFlags,
    limit: Limit = 16,
    tolerance: Tolerance = None,
    reference_device: ReferenceDevice = "cpu",
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Show in which layer two builds part, on the same tokens. With --model, also which is nearer to PyTorch."""
    from parity import compare_bundles
    from qnn_cli import render
    from qnn_cli.terminal import say_json
    from qnn_runner.templates import DEFAULT_PROMPT

    with ending("compare", junit, [*bundle.inputs, other]) as end:
        given, first, second = prompt.read(), bundle.open(), replace(bundle, path=other).open()
        end.protect([*first.input_folders, *second.input_folders])
        with backend.build(first) as one, backend.build(second) as another:
            builds = compare_bundles(
                first,
                second,
                (one, another),
                DEFAULT_PROMPT if given is None else given,
                limit,
                raw=prompt.raw,
                tolerance=tolerance,
                with_pytorch=bundle.model is not None,
                reference_device=reference_device,
            )
        if as_json:
            say_json(builds.to_json())
        else:
            render.show_builds(builds, str(bundle.path), str(other))
        end.finish(builds.table, builds.findings)
