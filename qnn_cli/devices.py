"""`device`: commands about a phone."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

from qnn_cli.options import BundleFlags, Json, Out, PhoneFlags, grouped, usage_error

app = Typer(help="List, check, fill and clean Android phones over adb, and test them.", no_args_is_help=True)


@app.command("list")
@grouped
def list_(phone: PhoneFlags, as_json: Json = False) -> None:
    """Show each phone's chip, Hexagon version, memory and free space."""
    from android_push import list_devices
    from qnn_cli.terminal import say, say_json, say_table

    devices = [device for device in list_devices(phone.timeout) if phone.serial in (None, device.serial)]
    if as_json:
        return say_json({"devices": [asdict(device) for device in devices]})
    if not devices:
        return say("No device is attached.")
    rows = [
        (
            d.serial,
            d.state,
            d.chip or "unknown",
            f"v{d.hexagon}" if d.hexagon else "unknown",
            _gb(d.memory),
            _gb(d.free_space),
        )
        for d in devices
    ]
    say_table(("Serial", "State", "Chip", "Hexagon", "Memory", "Free space"), rows)


def _gb(size: int | None) -> str:
    return "unknown" if size is None else f"{size / 1e9:.1f} GB"


@app.command()
@grouped
def check(bundle: BundleFlags, phone: PhoneFlags, as_json: Json = False) -> None:
    """Check that a bundle can run on the phone, without sending it."""
    from android_push import check_device
    from context_bins.results.table import Row, Subject, Table
    from qnn_cli import render
    from qnn_cli.terminal import say_json

    findings, notes = check_device(phone.open(), bundle.open())
    fits = Row.with_findings(Subject("config", "of the phone"), findings)
    table = Table().with_rows([fits, Row.left_out(Subject("run"), "whether it fits the phone; nothing was run")])
    if as_json:
        say_json(table.to_json(findings, notes))
    else:
        render.show_verdict(table, findings)
        render.show_notes(notes)
    raise Exit(table.exit_status)


@app.command()
@grouped
def push(bundle: BundleFlags, phone: PhoneFlags, as_json: Json = False) -> None:
    """Send a bundle and QNN's libraries, or whatever of them has changed."""
    from qnn_cli.terminal import say, say_json

    folder, sent = phone.open().push_bundle(bundle.open())
    if as_json:
        return say_json({"folder": folder, "bytes_sent": sent})
    say(f"Sent {sent / 1e6:.1f} MB. The bundle is in {folder}")


@app.command()
@grouped
def clean(phone: PhoneFlags) -> None:
    """Remove /data/local/tmp/qnn-runner, and nothing else."""
    phone.open().clean()


@app.command()
@grouped
def worker(out: Out) -> None:
    """Write the resident worker's source. Then `sh DIR/build.sh FOLDER` builds it, for --worker FOLDER."""
    from importlib.resources import files

    from context_bins.system.output import staged
    from qnn_cli.terminal import say

    with staged(out, "device worker") as stage:
        for name in ("qnn_worker.c", "build.sh"):
            (stage / name).write_bytes((files("android_push") / "worker" / name).read_bytes())
    say(f"Wrote {out}. With ANDROID_NDK_HOME set, run: sh {out / 'build.sh'} FOLDER")


@app.command()
@grouped
def selftest(
    phone: PhoneFlags,
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="Default: selftest-TIME.json.")] = None,
) -> None:
    """Run a tiny model by every route that this machine and its phone have, and write a file for a bug report."""
    from context_bins.system.files import write_json
    from parity.selftest import run_selftest
    from qnn_cli.terminal import say, say_table

    out = out or Path(f"selftest-{time.strftime('%Y%m%d-%H%M%S')}.json")
    if out.exists() or not out.parent.is_dir():
        raise usage_error(f"{out} exists already, or its folder does not. Give -o a new file in an existing folder.")
    result = run_selftest(phone.open, phone.soc, phone.timeout)
    write_json(out, result.to_json())
    say_table(("Route", "Result", ""), [(route.name, route.result, route.details[0]) for route in result.routes])
    for reason in result.left_out:
        say(f"Not tried. {reason}")
    say(f"\nWrote {out}. It holds versions and logs, and no serial number or user name.")
    raise Exit(0 if result.passed else 1)
