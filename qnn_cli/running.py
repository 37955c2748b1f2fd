"""Commands that run a bundle without a reference."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from qnn_cli.options import BackendFlags, BundleFlags, Json, Limit, Pictures, PromptFlags, grouped, usage_error

if TYPE_CHECKING:
    from context_bins import Bundle
    from qnn_runner import Backend, Sampler

_STOPS = {"eos": "the model ended its turn", "length": "-n was reached", "context": "the context is full"}


@dataclass(frozen=True)
class OptionalBundleFlags(BundleFlags):
    path: Annotated[Path | None, Argument(metavar="[BUNDLE]", help="Folder of shards.")] = None  # type: ignore[assignment]


@dataclass(frozen=True)
class SamplerFlags:
    temperature: Annotated[float | None, Option(help="Sample. Default: greedy, or 1 with the next three.")] = None
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None
    top_p: Annotated[float | None, Option(help="Sample among tokens of this total probability.")] = None
    seed: Annotated[int | None, Option(help="Seed for sampling. Default: 0.")] = None

    def build(self) -> "Sampler":
        from qnn_runner import Sampler

        given = {name: value for name, value in asdict(self).items() if value is not None}
        return Sampler(**given) if given else Sampler(temperature=0)


@dataclass(frozen=True)
class RecordFlags:
    record: Annotated[
        Path | None, Option(metavar="DIR|FILE.qnndump", help="Write every call's inputs and outputs.")
    ] = None
    record_steps: Annotated[str | None, Option(metavar="0-2,9", help="Record only these steps.")] = None
    no_cache_inputs: Annotated[bool, Option("--no-cache-inputs", help="Leave them out of the record.")] = False

    @contextmanager
    def around(self, backend: "Backend", bundle: "Bundle") -> Iterator["Backend"]:
        from context_bins.system.output import new_file, staged
        from qnn_runner.dump_stream import SUFFIX
        from qnn_runner.dump_writer import StreamRecorder, write_dump
        from qnn_runner.trace import Recorder

        if self.record is None:
            if self.record_steps or self.no_cache_inputs:
                raise usage_error("--record-steps and --no-cache-inputs go with --record DIR.")
            yield backend
            return
        spans = self._spans()

        def keeps(step: int) -> bool:
            return any(step in span for span in spans)

        if self.record.suffix.lower() == SUFFIX:
            with new_file(self.record, bundle.input_folders) as file:
                yield StreamRecorder(backend, file, keeps, not self.no_cache_inputs)
            return
        with staged(self.record, "run --record", bundle.input_folders) as stage:
            yield (recorder := Recorder(backend))
            write_dump(recorder.trace, bundle, stage, keeps, not self.no_cache_inputs)

    def _spans(self) -> list[range]:
        parts = [re.fullmatch(r" *(\d+)(?:-(\d+))? *", part) for part in (self.record_steps or f"0-{2**31}").split(",")]
        if not all(part and int(part[1]) <= int(part[2] or part[1]) for part in parts):
            raise usage_error("--record-steps takes steps and ranges such as 0-2,9.")
        return [range(int(part[1]), int(part[2] or part[1]) + 1) for part in parts if part]


@grouped
def header(
    bundle: OptionalBundleFlags,
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="Default: qnn-host.")] = None,
    python: Annotated[bool, Option("--python", help="With no bundle, print qnn_dump.py in its place.")] = False,
) -> None:
    """Write C headers for a host of this bundle. With no bundle, print qnn_dump.h, which writes a dump from an app."""
    from context_bins.system.output import default_output, staged
    from qnn_cli.terminal import say, stream
    from qnn_runner.host_code.header import dump_header, write_host_code

    if bundle.path is None:
        if out:
            raise usage_error("-o goes with a bundle. Without one, the header is printed.")
        return stream(dump_header("qnn_dump.py" if python else "qnn_dump.h"))
    opened = bundle.open()
    out = out or default_output("qnn-host", opened.input_folders)
    with staged(out, "header", opened.input_folders) as stage:
        write_host_code(opened, stage)
    say(f"Wrote qnn_host.h, qnn_dump.h, qnn_dump.py and HOST_CONTRACT.md into {out}")


@grouped
def run(
    bundle: BundleFlags,
    prompt: PromptFlags,
    backend: BackendFlags,
    sampler: SamplerFlags,
    record: RecordFlags,
    limit: Limit = 128,
    images: Pictures = None,
    system: Annotated[str | None, Option(help="System message.")] = None,
    then: Annotated[list[str] | None, Option(metavar="TEXT", help="A further turn on the same cache.")] = None,
    as_json: Json = False,
) -> None:
    """Generate text with the shards."""
    from qnn_cli.terminal import say, say_json, stream, warn
    from qnn_runner import Chat

    turns, sample, opened = [prompt.require(), *(then or ())], sampler.build(), bundle.open()
    for note in opened.notes:
        warn(f"Note: {note.message}")
    with backend.build(opened, may_edit_graphs=not record.record) as device, record.around(device, opened) as running:
        chat, replies = Chat(opened, running, system, images or ()), []
        for turn in turns:
            replies.append(
                reply := chat.send(turn, limit, raw=prompt.raw, sample=sample, on_text=None if as_json else stream)
            )
            if not as_json:
                say("" if reply.text is not None else ",".join(map(str, reply.ids)))
                warn(f"[{len(reply.ids)} tokens; stop: {reply.stop}, {_STOPS[reply.stop]}]")
    if as_json:
        say_json(asdict(replies[-1]) | {"turns": [asdict(reply) for reply in replies]})


@grouped
def bench(
    bundle: BundleFlags,
    backend: BackendFlags,
    pp: Annotated[int, Option(min=0, help="Prompt tokens.")] = 512,
    tg: Annotated[int, Option(min=0, help="Generated tokens.")] = 128,
    repetitions: Annotated[int, Option("--repetitions", "-r", min=1)] = 3,
    as_json: Json = False,
) -> None:
    """Measure prompt and generation speed, load time and memory."""
    from qnn_cli import render
    from qnn_cli.terminal import say_json
    from qnn_runner.timing import time_bundle

    opened = bundle.open()
    with backend.build(opened, may_edit_graphs=True) as device:
        timing = time_bundle(opened, device, pp, tg, repetitions)
    if as_json:
        return say_json(asdict(timing))
    render.show_timing(timing)
