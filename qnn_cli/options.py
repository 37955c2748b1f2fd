"""Options that several commands share, in groups that each build the thing they describe."""

import functools
import inspect
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from android_push import Phone
    from context_bins.bundles.bundle import Bundle, Options
    from qnn_runner import Backend

Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Out = Annotated[Path, Option("--out", "-o", metavar="DIR", help="Folder to write.")]
Model = Annotated[str, Argument(metavar="MODEL", help="Hugging Face id or folder.")]
Limit = Annotated[int, Option("--max-tokens", "-n", min=1, help="Most tokens to generate.")]
Template = Annotated[str | None, Option(help="Chat template: dolly, another built-in name, or a Jinja file.")]
Adapter = Annotated[str | None, Option(help="A PEFT adapter, by id or folder, to merge into the model.")]
Pictures = Annotated[list[Path] | None, Option("--image", metavar="FILE", help="A picture that goes with the prompt.")]
ImageSize = Annotated[str | None, Option(metavar="WIDTHxHEIGHT", help="Of the pictures that the encoder takes.")]
Evidence = Annotated[bool, Option("--evidence", help="Also print the evidence, the trials and each shard's figures.")]
ReferenceDevice = Annotated[str, Option(metavar="cpu|cuda", help="Where PyTorch runs.")]
Sdk = Annotated[Path | None, Option(metavar="DIR", help="Your QAIRT SDK. Default: QNN_SDK_ROOT.")]
Tolerance = Annotated[
    float | None, Option(min=0, max=200, metavar="DB", help="Outputs that agree less than this differ.")
]
Timeout = Annotated[float, Option(min=0.001, max=1e6, help="Seconds that one QNN or device operation may take.")]

_AROUND_IDS = re.compile(r"[A-Za-z_][\w.]*(?=\()|\b(?:dtype|device|shape)=(?:\([^)]*\)|[^,)]*)")  # tensor(…, dtype=…)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each dataclass parameter into one option for each of its fields. Two of them may share one."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in parameters.items() if is_dataclass(each.annotation)
    }
    spread = {
        inner.name: inner.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, each in parameters.items()
        for inner in (inspect.signature(groups[name]).parameters.values() if name in groups else [each])
    }

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        from qnn_cli.terminal import showing_progress

        built = {name: group(**{f.name: values[f.name] for f in fields(group)}) for name, group in groups.items()}
        with showing_progress():
            command(**built, **{name: values[name] for name in parameters if name not in groups})

    wrapper.__signature__ = inspect.Signature([*spread.values()])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in spread.values()}
    return wrapper


def usage_error(message: str) -> Exception:
    from context_bins import QnnRunnerError

    return QnnRunnerError(message)


class Precision(StrEnum):
    float = "float"
    w8a16 = "w8a16"
    w4a16 = "w4a16"


@dataclass(frozen=True)
class BundleFlags:
    path: Annotated[Path, Argument(metavar="BUNDLE", help="Folder of shards; .onnx, .pte or .gguf; or a hub id.")]
    model: Annotated[
        str | None, Option(help="Hugging Face id or folder: the reference, and what the bundle lacks.")
    ] = None
    chunk: Annotated[int | None, Option(min=1, help="Tokens per prompt call, where shapes are dynamic.")] = None
    context: Annotated[int | None, Option(min=2, help="Context length, where there are several or it is dynamic.")] = (
        None
    )
    rope_theta: Annotated[float | None, Option(help="RoPE base, in place of the bundle's.")] = None
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Read a tensor as if it had a usual name.")] = (
        None
    )
    precision: Annotated[Precision | None, Option(help="What is inside binaries that do not say.")] = None
    template: Template = None
    adapter: Adapter = None
    sdk: Sdk = None
    variant: Annotated[str | None, Option(help="Which export, where there are several: fp16, q4, ...")] = None
    image_size: ImageSize = None
    no_verify: Annotated[bool, Option("--no-verify", help="Accept files that were edited on purpose.")] = False

    @property
    def inputs(self) -> list[Path | str | None]:
        """As far as they are known before it is opened."""
        return [self.path, self.model, self.adapter]

    def options(self) -> "Options":
        from context_bins.bundles.bundle import Options

        pairs = [pair.rpartition("=") for pair in self.rename or ()]
        if not all(old and new for old, _, new in pairs):
            raise usage_error("--rename takes OLD=NEW, such as --rename bias=attention_mask.")
        rename = {old: new for old, _, new in pairs}
        return Options(
            self.model,
            self.chunk,
            self.context,
            self.rope_theta,
            rename,
            "nothing" if self.no_verify else "hashes",
            self.precision and self.precision.value,
            self.template,
            adapter=self.adapter,
            sdk=self.sdk,
            variant=self.variant,
            image_size=parse_size(self.image_size),
        )

    def open(self) -> "Bundle":
        from context_bins.bundles.reader import whole_bundle

        return whole_bundle(self.path, self.options())


@dataclass(frozen=True)
class PhoneFlags:
    serial: Annotated[str | None, Option(help="The phone, if there are several. Default: ANDROID_SERIAL.")] = None
    sdk: Sdk = None
    soc: Annotated[str | None, Option(help="The chip, as a name or as MODEL:vHEXAGON. Default: the phone's own.")] = (
        None
    )
    worker: Annotated[Path | None, Option(metavar="DIR", help="The built worker. Default: QNN_RUNNER_WORKER.")] = None
    timeout: Timeout = 1800

    def open(self) -> "Phone":
        from android_push import Phone

        return Phone(self.serial, sdk=self.sdk, worker=self.worker, timeout=self.timeout, soc=self.soc)


@dataclass(frozen=True)
class HubFlags:
    device: Annotated[list[str] | None, Option(metavar="NAME", help="A device of AI Hub. parity takes several.")] = None
    yes: Annotated[bool, Option("--yes", help="Upload to AI Hub without asking.")] = False
    hub_option: Annotated[
        list[str] | None,
        Option(
            metavar="[JOB:]OPTIONS",
            help="Further options for AI Hub's jobs, or for its compile, link or inference job.",
        ),
    ] = None

    def devices(self) -> list[str]:
        if not self.device:
            raise usage_error("AI Hub needs --device NAME. `qai-hub list-devices` shows the names.")
        return list(dict.fromkeys(self.device))

    def confirm(self, uploads: list[tuple[str, int]]) -> bool:
        from qnn_cli.terminal import asking, warn

        warn(
            "\n".join(["To upload to Qualcomm AI Hub:", *(f"  {name}, {size / 1e6:.1f} MB" for name, size in uploads)])
        )
        if not self.yes:
            warn("Go ahead? [y/N]")
        with asking():
            return self.yes or sys.stdin.readline().strip().lower() in ("y", "yes")


class BackendName(StrEnum):
    ort = "ort"
    htp = "htp"
    adb = "adb"
    hub = "hub"


@dataclass(frozen=True)
class BackendFlags(PhoneFlags):
    backend: Annotated[BackendName | None, Option(help="Default: ort for ONNX, htp for context binaries.")] = None
    threads: Annotated[int, Option(min=0, max=1024, help="Threads for ort; 0 is one for each core.")] = 0

    def build(self, bundle: "Bundle", may_edit_graphs: bool = False) -> "Backend":
        from android_push import open_adb_backend
        from qnn_cli.terminal import warn
        from qnn_runner import HtpBackend, OrtBackend, QuickOrtBackend

        name = self.backend or (BackendName.htp if bundle.graphs[0].binary else BackendName.ort)
        if name == BackendName.hub:
            raise usage_error(
                "A call on AI Hub takes minutes, and each token needs one for every shard. Use it with `parity`."
            )
        if name == BackendName.adb:
            return open_adb_backend(self.open(), bundle)
        if self.serial or self.worker:
            warn(f"Warning: this runs here, on {name}. --serial and --worker take effect with --backend adb.")
        if name == BackendName.htp:
            return HtpBackend(self.soc, self.timeout)
        return QuickOrtBackend(self.threads) if may_edit_graphs else OrtBackend(self.threads)


@dataclass(frozen=True)
class PromptFlags:
    prompt: Annotated[str | None, Option("--prompt", "-p", help="Text, put through the chat template.")] = None
    prompt_file: Annotated[Path | None, Option(help="The same from a file, or from standard input with -.")] = None
    ids: Annotated[str | None, Option(metavar="1,2,3", help="Token ids, fed as they are.")] = None
    raw: Annotated[bool, Option("--raw", help="Leave the chat template out.")] = False

    def read(self) -> str | list[int] | None:
        if sum(value is not None for value in (self.prompt, self.prompt_file, self.ids)) > 1:
            raise usage_error("Give only one of -p, --prompt-file and --ids.")
        if self.prompt_file:
            return read_typed(self.prompt_file, keep_newline=self.raw)
        return self.prompt if self.ids is None else parse_ids(self.ids, "--ids")

    def require(self) -> str | list[int]:
        if (prompt := self.read()) is None:
            raise usage_error("There is no prompt. Give -p TEXT, --prompt-file FILE or --ids 1,2,3.")
        return prompt


def read_typed(path: Path, keep_newline: bool = False, errors: str = "strict") -> str:
    """An editor's last newlines are no part of a message, but they are part of a template typed out in full."""
    from context_bins.system.files import read_text, text_from

    text = text_from(sys.stdin.buffer, "The standard input", errors) if path == Path("-") else read_text(path, errors)
    last_line_ends = text.find("\n", len(text.rstrip()))
    return text if keep_newline or last_line_ends < 0 else text[:last_line_ends]


def parse_size(text: str | None) -> tuple[int, int] | None:
    """One number is a square."""
    if text is None:
        return None
    if not (found := re.fullmatch(r"([1-9][0-9]{0,5})(?:[xX]([1-9][0-9]{0,5}))?", text.strip())):
        raise usage_error("--image-size takes a width and a height, such as 504x336.")
    return int(found[1]), int(found[2] or found[1])


def parse_ids(text: str, flag: str) -> list[int]:
    """As Python, numpy, PyTorch, C or a log prints them."""
    words = re.findall(r"[^\s,;()\[\]{}]+", _AROUND_IDS.sub(" ", text))
    if stray := next((word for word in words if not re.fullmatch(r"[-+]?[0-9]{1,18}", word)), None):
        hint = "Print all of them, with .tolist()." if stray == "..." else "Give them as 1,2,3."
        raise usage_error(f"{flag} takes whole numbers, and {stray[:40]!r} is none. {hint}")
    return [*map(int, words)]
