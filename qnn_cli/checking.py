"""Commands that end in a verdict."""

import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from qnn_cli.options import (
    Adapter,
    BackendFlags,
    BackendName,
    BundleFlags,
    Evidence,
    HubFlags,
    Json,
    Limit,
    Model,
    Pictures,
    PromptFlags,
    ReferenceDevice,
    Template,
    Tolerance,
    grouped,
    parse_ids,
    read_typed,
    usage_error,
)
from qnn_cli.verdicts import Junit, ending

if TYPE_CHECKING:
    from context_bins import Bundle
    from parity import Report


@grouped
def inspect(
    bundle: BundleFlags,
    tensors: Annotated[bool, Option("--tensors", help="List the graphs' tensors even if a fault shows.")] = False,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Show a bundle's shards, contract and encodings, and check it without running it."""
    from context_bins.inspection.inspector import inspect_bundle
    from qnn_cli import render
    from qnn_cli.terminal import say_json

    with ending("inspect", junit, bundle.inputs) as end:
        inspection = inspect_bundle(bundle.path, bundle.options())
        if (opened := inspection.bundle) and opened.model and opened.graphs[0].weights_file:
            from parity.states.gguf import with_the_file_checked

            inspection = with_the_file_checked(inspection, opened)
        if as_json:
            say_json(inspection.to_json())
        else:
            shown = inspection.to_json()
            if tensors or not inspection.findings:
                render.show_graphs([*filter(None, [shown["encoder"]]), *shown["graphs"]])
            render.show_files(shown["unread"])
            render.show_notes(inspection.notes)
            render.show_inspection(inspection.table)  # last, where it does not scroll away
        end.finish(inspection.table, inspection.findings)


@dataclass(frozen=True)
class ParityFlags:
    limit: Limit = 16
    continuation: Annotated[
        str | None, Option(metavar="TEXT", help="Replay this after the prompt; generate nothing.")
    ] = None
    dump: Annotated[
        Path | None, Option(metavar="PATH", help="Check an app's tensors, or what a runtime saved; run nothing.")
    ] = None
    genie: Annotated[
        bool, Option("--genie", help="Run the bundle under Genie with its own config, and check what Genie saves.")
    ] = False
    llama_cpp: Annotated[
        Path | None, Option(metavar="BUILD", help="Run a GGUF under this build of llama.cpp, and check what it saves.")
    ] = None
    llama_flags: Annotated[
        str | None, Option(metavar="FLAGS", help="Yours for llama.cpp, such as --llama-flags='-ctk q8_0'.")
    ] = None
    forced_tokens: Annotated[
        bool, Option("--forced-tokens", help="The dump's tokens were forced or bound to a grammar: judge no sampler.")
    ] = False
    shard: Annotated[int | None, Option(help="Check this shard alone, fed from PyTorch.")] = None
    max_kl: Annotated[
        float | None, Option(min=0, help="Mean KL above which a run without a fault is degraded. Default: 0.2.")
    ] = None
    thorough: Annotated[bool, Option("--thorough", help="Add the runs that one prompt misses.")] = False
    intermediates: Annotated[bool, Option("--intermediates", help="List every module's error; needs ONNX source.")] = (
        False
    )
    reference_device: ReferenceDevice = "cpu"
    images: Pictures = None

    def refuse_conflicts(self, bundle: "Bundle", has_prompt: bool, backend: BackendFlags, hub: HubFlags) -> None:
        from qnn_runner.genie.state import is_genie_state

        says_the_tokens = (has_prompt or self.continuation) and not (self.dump and self.dump.is_file())
        if self.dump and (says_the_tokens or backend.backend or self.shard or self.thorough):
            raise usage_error(
                "--dump takes no prompt, --continuation, --backend, --shard or --thorough: nothing is run."
            )
        runtime = "--genie" if self.genie else "--llama-cpp" if self.llama_cpp else None
        runs_elsewhere = backend.backend in (BackendName.ort, BackendName.hub) or (self.genie and self.llama_cpp)
        if runtime and any(
            (self.dump, self.shard, self.thorough, self.intermediates, self.continuation, runs_elsewhere)
        ):
            raise usage_error(
                f"{runtime} runs here or with --backend adb, and takes no --dump, --shard, --thorough, --intermediates "
                "or --continuation."
            )
        if self.images and (runtime or backend.backend == BackendName.hub):
            raise usage_error("--image goes with --dump, or with a run of our own on ort, htp or adb.")
        if self.llama_flags is not None and not self.llama_cpp:
            raise usage_error("--llama-flags goes with --llama-cpp.")
        is_of_genie = self.genie or (self.dump and is_genie_state(self.dump))
        if is_of_genie and (self.max_kl is not None or self.intermediates):
            raise usage_error(
                "Genie saves its cache and no logits or inner tensors, so --max-kl and --intermediates cannot apply. "
                "Use them in a run without Genie."
            )
        if self.genie and bundle.options.rope_theta is not None:
            raise usage_error("Genie takes RoPE from its config, so --rope-theta cannot apply. Change it there.")
        if self.shard and self.max_kl is not None:
            raise usage_error("--max-kl is a limit for the whole bundle, and --shard runs one part. Leave one out.")
        if self.forced_tokens and not self.dump:
            raise usage_error("--forced-tokens goes with --dump. To force tokens in a run, give --continuation.")
        if (
            (self.thorough or self.intermediates or self.continuation)
            if backend.backend == BackendName.hub
            else hub.device
        ):
            raise usage_error(
                "--device goes with --backend hub, and --thorough, --intermediates and --continuation do not."
            )

    def check(
        self,
        bundle: "Bundle",
        prompt: str | list[int] | None,
        raw: bool,
        backend: BackendFlags,
        hub: HubFlags,
        repairs: bool = True,
    ) -> "Report":
        from context_bins.system.progress import LOADING_PYTORCH, log

        options: dict[str, Any] = {"reference_device": self.reference_device}
        if self.max_kl is not None:
            options["max_kl"] = self.max_kl
        log.debug(LOADING_PYTORCH)
        if self.dump:
            from parity import check_dump

            options |= {"prompt": prompt, "raw": raw, "continuation": self.continuation, "images": self.images or ()}
            report = check_dump(
                bundle, self.dump, intermediates=self.intermediates, forced_tokens=self.forced_tokens, **options
            )
            has_a_kl = report.logits is not None or bundle.graphs[0].weights_file
            if self.max_kl is not None and not has_a_kl and report.verdict == "match":
                raise usage_error("--max-kl needs the logits, and the ids from step 0 on. Dump them, or leave it out.")
            return report
        asked: dict[str, Any] = {"limit": self.limit, "raw": raw} | ({} if prompt is None else {"prompt": prompt})
        if self.genie:
            from parity import check_genie

            phone = backend.open() if backend.backend == BackendName.adb else None
            return check_genie(
                bundle, phone=phone, timeout=backend.timeout, reference_device=self.reference_device, **asked
            )
        if self.llama_cpp:
            from parity import check_llama_cpp

            phone = backend.open() if backend.backend == BackendName.adb else None
            options |= asked | {"flags": _words_of(self.llama_flags or ""), "timeout": backend.timeout}
            return check_llama_cpp(bundle, self.llama_cpp, phone=phone, **options)
        options |= asked | {"shard": self.shard}
        if backend.backend == BackendName.hub:
            from parity import check_hosted
            from qnn_runner import HubBackend

            return check_hosted(
                bundle, [HubBackend(name, hub.confirm, hub.hub_option or ()) for name in hub.devices()], **options
            )
        options |= {"thorough": self.thorough, "intermediates": self.intermediates, "continuation": self.continuation}
        from parity import check_run

        with backend.build(bundle) as device:
            return check_run(bundle, device, repairs=repairs, images=self.images or (), **options)


def _words_of(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise usage_error(f"--llama-flags cannot be split as a shell would ({error}). Check its quotes.") from error


@grouped
def parity(
    invocation: Context,
    bundle: BundleFlags,
    prompt: PromptFlags,
    flags: ParityFlags,
    backend: BackendFlags,
    hub: HubFlags,
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="Default: parity-report.")] = None,
    evidence: Evidence = False,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Compare every call with PyTorch, and find where and why they first differ."""
    from context_bins.system.output import default_output, staged
    from context_bins.system.text import shell_word
    from qnn_cli import render
    from qnn_cli.terminal import say, say_json

    with ending("parity", junit, [*bundle.inputs, flags.dump]) as end:
        given, opened = prompt.read(), bundle.open()
        inputs = [*opened.input_folders, *filter(None, [flags.dump])]
        end.protect(inputs)
        flags.refuse_conflicts(opened, given is not None, backend, hub)
        out = out or default_output("parity-report", inputs)
        with staged(out, "parity", inputs) as stage:
            report = flags.check(opened, given, prompt.raw, backend, hub)

            from parity import write_report

            report = replace(report, command=" ".join(map(shell_word, ["qnn-runner", *invocation.obj])))
            write_report(report, stage)
        if as_json:
            say_json(report.to_json())
        else:
            render.show_report(report, evidence)
            say(
                f"\nReport: {out / 'report.html'}"
                + ("" if evidence else ". It has the evidence, which --evidence prints.")
            )
        end.finish(report.table, report.findings)


@grouped
def diff(
    bundle: BundleFlags,
    first: Annotated[Path, Argument(metavar="DUMP_A")],
    second: Annotated[Path, Argument(metavar="DUMP_B")],
    tolerance: Tolerance = None,
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Compare two dumps of one bundle. Needs no checkpoint."""
    from parity import diff_dumps
    from qnn_cli import render
    from qnn_cli.terminal import say, say_json, say_table

    with ending("diff", junit, [*bundle.inputs, first, second]) as end:
        difference = diff_dumps(bundle.open(), first, second, tolerance=tolerance)
        if as_json:
            say_json(difference.to_json())
        else:
            render.show_verdict(difference.coverage, difference.findings)
            say(f"\nCompared {difference.tokens} tokens, with a tolerance of {difference.tolerance:g} dB:")
            say_table(("Shard", "Worst dB"), list(difference.worst.items()))
            render.show_notes(difference.notes)
        end.finish(difference.coverage, difference.findings)


@grouped
def eval(
    bundle: BundleFlags,
    text: Annotated[Path, Option(metavar="FILE", help="Text to score.")],
    backend: BackendFlags,
    limit: Annotated[int | None, Option("--max-tokens", "-n", min=2, help="Score only this many tokens.")] = None,
    max_kl: Annotated[float | None, Option(min=0, help="Exit with status 1 if the mean KL is above this.")] = None,
    min_top1: Annotated[
        float | None, Option(min=0, max=1, help="Exit with status 1 if the share of equal top tokens is below this.")
    ] = None,
    reference_device: ReferenceDevice = "cpu",
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Measure KL, top-1 agreement and perplexity against PyTorch."""
    from qnn_cli import render
    from qnn_cli.terminal import say_json

    with ending("eval", junit, bundle.inputs) as end:
        content, opened = read_typed(text), bundle.open()
        end.protect(opened.input_folders)
        from parity import evaluate

        with backend.build(opened) as device:
            result = evaluate(opened, device, content, limit, reference_device=reference_device)
        table = result.table(max_kl, min_top1)
        if as_json:
            say_json(result.to_json() | table.to_json(table.findings, []) | {"missed": result.missed(max_kl, min_top1)})
        else:
            render.show_evaluation(result, table, has_limits=(max_kl, min_top1) != (None, None))
        end.finish(table, table.findings)


@grouped
def audit(
    model: Model,
    prompt: PromptFlags,
    output: Annotated[str | None, Option(metavar="TEXT", help="What the runtime printed; may be empty.")] = None,
    output_file: Annotated[Path | None, Option(metavar="FILE", help="The same from a file.")] = None,
    output_ids: Annotated[str | None, Option(metavar="1,2,3", help="The same as ids.")] = None,
    system: Annotated[str | None, Option(help="The system message, if the app sets one.")] = None,
    template: Template = None,
    adapter: Adapter = None,
    reference_device: ReferenceDevice = "cpu",
    junit: Junit = None,
    as_json: Json = False,
) -> None:
    """Explain what any runtime printed, from the text alone."""
    from qnn_cli import render
    from qnn_cli.terminal import say_json

    with ending("audit", junit, [model, adapter]) as end:
        if sum(value is not None for value in (output, output_file, output_ids)) != 1:
            raise usage_error("Give exactly one of --output, --output-file and --output-ids.")
        text = read_typed(output_file, errors="replace") if output_file else output
        asked, printed = prompt.require(), parse_ids(output_ids or "", "--output-ids") if text is None else text
        from parity import Auditor

        result = Auditor(model, template, reference_device=reference_device, adapter=adapter).audit(
            asked, printed, raw=prompt.raw, system=system
        )
        if as_json:
            say_json(result.to_json())
        else:
            render.show_audit(result)
        end.finish(result.table, result.findings)
