"""Reports as terminal text: the verdict and the first cause first."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

from context_bins.findings import Finding
from parity.report.words import COLUMNS, DECIBELS, ORIGINS, cost_in_words, unaccounted_in_words
from qnn_cli.losses import meaning_of
from qnn_cli.terminal import say, say_table

if TYPE_CHECKING:
    from context_bins.results.table import Table
    from parity.audit.auditor import Audit
    from parity.builds import TwoBuilds
    from parity.evaluation import Evaluation
    from parity.fixing import Fixed
    from parity.report.data import Generation, Report
    from qnn_runner.timing import Timing

_COLOURS = {"match": "bold green", "degraded": "bold yellow", "inconclusive": "bold yellow", "diverged": "bold red"}
_LEAST_KL = 1e-3  # that is worth a line
_TOLD_IN_FULL = 2  # findings
_MEANINGS = {
    "degraded": "Nothing is broken, but quantization changes the answers too much.",
    "inconclusive": "No fault was found, but too little could be compared to call it right.",
}


def show_verdict(table: "Table", findings: Sequence[Finding], caveat: str | None = None, evidence: bool = True) -> None:
    say(f"Verdict: {_with_scope(table)}", _COLOURS[table.verdict])
    if table.verdict in _MEANINGS:
        say(_MEANINGS[table.verdict])
    if caveat:
        say(caveat, "bold yellow")
    _list_findings(findings, evidence)
    _list_gaps(table)


def _with_scope(table: "Table") -> str:
    """A fault stands whatever else was compared. Any other verdict reaches only as far as its scope."""
    return table.verdict if table.verdict == "diverged" else f"{table.verdict} ({table.scope})"


def _list_gaps(table: "Table") -> None:
    if table.gaps:
        say()
    for gap in table.gaps:
        say(f"Not shown: {gap.message} {gap.fix}")


def show_inspection(table: "Table") -> None:
    say()
    verdict = (
        f"No fault shows in the files ({table.scope})." if table.verdict == "match" else f"Verdict: {table.verdict}"
    )
    say(verdict, _COLOURS[table.verdict])
    say("Nothing was run, so this says nothing about the numbers. `qnn-runner parity` checks those.")
    _list_findings(table.findings)


def _list_findings(findings: Sequence[Finding], evidence: bool = True) -> None:
    """Without the evidence, later findings get one line each: mending the first ones often mends them too."""
    for number, finding in enumerate(findings, 1):
        if number > _TOLD_IN_FULL and not evidence:
            say(f"{number}. {finding.message} Cause: {finding.cause_in_words}.")
            continue
        say(f"\n{number}. {finding.message}", "bold")
        say(f"   Cause: {finding.cause_in_words}. Origin: {finding.origin} ({ORIGINS[finding.origin]}).")
        if cost := cost_in_words(finding):
            say(f"   Cost: {cost}")
        if finding.place:
            say(f"   Place: {finding.place}")
        if finding.fix:
            say(f"   Fix: {finding.fix}")
        for line in finding.evidence if evidence else finding.evidence[-1:] if len(finding.causes) > 1 else ():
            say(f"   - {line}")


def show_notes(notes: Sequence[Finding]) -> None:
    if notes:
        say()
    for note in notes:
        say(f"Note: {note.message} {note.fix or ''}".rstrip())


def show_report(report: "Report", evidence: bool = False) -> None:
    left, logits = report.unaccounted_kl, report.logits
    caveat = unaccounted_in_words(left, logits.kl) if left and logits else None
    show_verdict(report.table, report.findings, caveat, evidence)
    if planned := [*filter(None, dict.fromkeys(report.planned_changes))]:
        say(f"\n`qnn-runner fix` would try this on a copy: {' '.join(planned)}")
    _show_texts(report)
    if evidence:
        _show_trials(report)
        _show_shards(report)
    for headings, rows in _further_tables(report, evidence):
        if rows:
            say()
            say_table(headings, rows)
    show_notes([note for note in report.notes if evidence or note.cause != "length-limit" or report.backend == "dump"])


def _show_texts(report: "Report") -> None:
    say()
    for label, generation in ((report.backend, report.generated), ("PyTorch", report.reference)):
        if generation and generation.ids:
            say(f"{label:>9}: {_words(generation)}")
    if report.verdict == "diverged" and report.reference and report.reference.ids == report.generated.ids != []:
        say("These few tokens happen to be the same. A fault often shows only in a longer text.")
    if report.verdict != "diverged" and report.logits and report.logits.kl > _LEAST_KL:
        say(f"The mean KL from PyTorch is {report.logits.kl:.2g}. {meaning_of(report.logits.kl)}")


def _show_trials(report: "Report") -> None:
    for repair in (each for each in report.repairs if each.helped):
        say(f"\n{repair.headline}. {repair.action}")
        for label, outcome in (("before", repair.before), ("after", repair.after)):
            kl = "" if outcome.kl is None else f", KL {outcome.kl:.3g}"
            say(f"{label:>9}: {_words(outcome.generated)} ({'?' if outcome.error is None else outcome.error} dB{kl})")


def _show_shards(report: "Report") -> None:
    legend = "Agreement with PyTorch in dB: higher is better." if report.verdict == "match" else COLUMNS
    say(f"\n{legend} The rounding is that of {report.precision}.")
    fed_wrongly = {finding.shard for finding in report.findings if finding.origin == "host"}
    rows = []
    for shard in report.shards:
        mark = "DIVERGED" if shard.diverged else "WRONG INPUT" if shard.shard in fed_wrongly else ""
        rows.append(
            (shard.shard, _span(shard.layers), shard.local, shard.floor, shard.position, shard.accumulated, mark)
        )
    say_table(("Shard", "Layers", "Local", "Floor", "Worst token", "Accumulated", ""), rows)
    if logits := report.logits:
        say(f"Logits: mean KL {logits.kl:.3g}, top-1 {logits.top1:.0%}, largest difference {logits.max_difference:.3g}")


def _further_tables(report: "Report", evidence: bool) -> Iterator[tuple[Sequence[str], Sequence[Sequence[object]]]]:
    if devices := report.devices:
        shards = [[f"Shard {s.shard}", *(device.local[s.shard] for device in devices)] for s in report.shards]
        yield (
            ("Local dB", *(each.name for each in devices)),
            [*shards, ["Verdict", *(each.verdict for each in devices)]],
        )
    if evidence:
        yield ("Back in float", "", "KL recovered"), [(r.kind, r.name, f"{r.recovered:.3g}") for r in report.ranking]
    checks = [(c.name, "passes" if c.passed else "FAILS", c.error) for c in report.checks]
    yield ("Further run", "Result", "Worst dB"), checks
    inner = [
        (i.step, i.shard, f"{i.module} {i.side}", i.tensor, i.backend, i.error, i.floor) for i in report.intermediates
    ]
    yield ("Step", "Shard", "Module", "ONNX tensor", "On", "dB", "Floor"), inner


def _words(generation: "Generation | None") -> str:
    return "" if generation is None else str(generation.ids) if generation.text is None else repr(generation.text)


def show_audit(audit: "Audit") -> None:
    show_verdict(audit.table, audit.findings)
    show_notes(audit.notes)
    if audit.leads:
        say()
        say_table(
            ("Explanation", "Nats over the correct prompt"), sorted(audit.leads.items(), key=lambda each: -each[1])[:6]
        )
    say(f"\nPrompt to use: {audit.prompt!r}\nIts ids: {audit.prompt_ids}\nStop ids: {audit.stop_ids}")


def show_graphs(graphs: Sequence[dict[str, Any]]) -> None:
    for graph in graphs:
        file = graph["binary"]["path"] if graph["binary"] else graph["source"]
        target = f", for {graph['binary']['soc']}" if graph["binary"] and graph["binary"]["soc"] else ""
        shape = (
            f"{graph['chunk']} token(s) a call, context {graph['context']}, layers {_span(graph['layers']) or 'none'}"
        )
        title = f"Shard {graph['shard']}, {graph['graph']}: {shape}" if graph["shard"] else "The image encoder"
        say(f"\n{title}{target}\n{file}", "bold")
        rows = [row for side in ("inputs", "outputs") for row in _tensor_rows(side[:-4], graph[side])]
        say_table(("", "Role", "Tensor", "Type", "Shape", "Scale", "Zero point"), rows)


def show_files(files: Sequence[dict[str, Any]]) -> None:
    """Every tensor, as the file has it. A size that is left open shows as -1."""
    for file in files:
        say(f"\nShard {file['shard']}: {file['file']}", "bold")
        tensors = [(side[:-4], each) for side in ("inputs", "outputs") for each in file[side]]
        rows = [(side, each["name"], each["dtype"], list(each["shape"])) for side, each in tensors]
        say_table(("", "Tensor", "Type", "Shape"), rows)


def _tensor_rows(side: str, tensors: Sequence[dict[str, Any]]) -> list[tuple[object, ...]]:
    """One row for each role: a shard can have hundreds of cache tensors, and --json lists them all."""
    rows: list[tuple[object, ...]] = []
    ordered = sorted(tensors, key=lambda tensor: {"key": 1, "value": 2}.get(tensor["role"], 0))
    for role, group in groupby(ordered, key=lambda tensor: tensor["role"]):
        first, *more = alike = list(group)
        encodings = [tensor["encoding"] for tensor in alike if tensor["encoding"]]
        scales, zeros = (_extent([encoding[key] for encoding in encodings]) for key in ("scale", "zero_point"))
        name = first["name"] + (f" and {len(more)} more" if more else "")
        rows.append((side, role, name, first["dtype"], list(first["shape"]), scales, zeros))
    return rows


def _extent(values: Sequence[float]) -> str | None:
    return " to ".join(f"{value:.6g}" for value in sorted({min(values), max(values)})) if values else None


def _span(layers: Sequence[int] | None) -> str | None:
    return f"{layers[0]}-{layers[1]}" if layers else None


def show_timing(timing: "Timing") -> None:
    rows = [
        (
            each.test,
            f"{each.tokens_per_second:.4g} +- {each.stddev:.2g}",
            *(f"{seconds:.3g}" for seconds in (*each.shard_seconds.values(), each.scheduler_seconds)),
        )
        for each in timing.results
    ]
    shards = [f"Shard {shard} s" for shard in timing.results[0].shard_seconds]
    say_table(("Test", "Tokens/s", *shards, "Scheduler s"), rows)
    first_token = "" if timing.first_token_seconds is None else f", first token {timing.first_token_seconds:.3g} s"
    load = (
        "is in the shards' times, as they take turns in memory"
        if timing.load_seconds is None
        else f"{timing.load_seconds:.3g} s"
    )
    say(f"Load {load}{first_token}, peak memory {timing.peak_memory / 1e6:.0f} MB")
    if timing.emulated:
        say("These are the emulator's times. They say nothing about a phone.")


def show_evaluation(result: "Evaluation", table: "Table", has_limits: bool) -> None:
    say(f"Tokens      {result.tokens}")
    say(f"Mean KL     {result.kl:.4g} +- {result.kl_stderr:.2g}")
    say(f"Top-1       {result.top1:.1%} +- {result.top1_stderr:.1%}")
    say(f"Perplexity  {result.perplexity:.4g} +- {result.perplexity_stderr:.2g}")
    say(f"PyTorch's   {result.reference_perplexity:.4g} +- {result.reference_perplexity_stderr:.2g}")
    say("KL is how far the chances of the next token are from PyTorch's; 0 is equal. " + meaning_of(result.kl))
    say("Top-1 is how often both would choose the same token. Perplexity is the surprise at the text; lower is better.")
    for graphs in result.other_graphs:
        kl = f"{graphs.kl_difference:+.2g} +- {graphs.kl_difference_stderr:.2g}"
        say(f"Through {graphs.label} alone, the KL of {graphs.tokens} tokens differs by {kl}.")
    for finding in table.findings:
        say(f"Failed: {finding.message}", _COLOURS["diverged"])
    if not table.findings:
        say(f"{'Within the limits' if has_limits else 'Scored'} ({table.scope}).")
    _list_gaps(table)


def show_fixed(fixed: "Fixed") -> None:
    say(
        f"Wrote {fixed.folder}, with {len(fixed.changes) or 'no'} change{'' if len(fixed.changes) == 1 else 's'}.",
        "bold",
    )
    for number, change in enumerate(fixed.changes, 1):
        say(f"\n{number}. {change.description}", "bold")
        say(f"   Because: {change.finding.message}")
        kl = (
            ""
            if change.kl_after is None or change.kl_before is None
            else f", mean KL from {change.kl_before:.3g} to {change.kl_after:.3g}"
        )
        is_left = change.before == change.after == "diverged"
        verdicts = "a fault was still left" if is_left else f"from {change.before} to {change.after}"
        say(f"   Measured: {verdicts}{kl}.")
        more = f" and {len(change.files) - 6} more" if len(change.files) > 6 else ""
        say(f"   Files: {', '.join(change.files[:6])}{more}")
    for (reason, fix), alike in groupby(fixed.unmended, key=lambda each: (each.reason, each.finding.fix)):
        say()
        for each in alike:
            say(f"Not mended: {each.finding.message}", "bold")
        say(f"   Why not: {reason}")
        if fix:
            say(f"   What to do: {fix}")
    say(f"\nVerdict on the copy: {_with_scope(fixed.copy_table)}", _COLOURS[fixed.verdict])
    if fixed.verdict == "match" and fixed.unmended:
        say("That is for the bundle alone, run here. What is listed as not mended is still wrong.", "bold red")
    if report := fixed.report:
        say(f"Asked something that it was not repaired on, it says {_words(report.generated)} ({report.verdict}).")
    _list_gaps(fixed.copy_table)
    show_notes(fixed.notes)


def show_builds(builds: "TwoBuilds", first: str, second: str) -> None:
    if builds.verdict == "match":
        say(
            f"The builds agree to {builds.tolerance:g} dB or more in every layer ({builds.table.scope}).",
            _COLOURS["match"],
        )
    else:
        say(builds.findings[0].message if builds.findings else _with_scope(builds.table), _COLOURS[builds.verdict])
    _list_gaps(builds.table)
    for line in (line for finding in builds.findings for line in finding.evidence):
        say(line)
    logits = builds.logits
    say(f"Over {len(builds.ids)} tokens, the mean KL between them is {logits.kl:.3g}.")
    say(f"{logits.top1:.0%} of their top tokens are the same.")
    if builds.from_pytorch:
        nearer = {"first": f"{first} is", "second": f"{second} is", None: "Neither is clearly"}[builds.nearer]
        kls = f"{builds.from_pytorch[0].kl:.3g} for {first} and {builds.from_pytorch[1].kl:.3g} for {second}"
        say(f"{nearer} nearer to PyTorch: the mean KL from it is {kls}.")
    say(f"\nAgreement in dB. {DECIBELS}")
    rows = [(each.layer, each.keys, each.values) for each in builds.layers]
    say_table(("Layer", "Keys", "Values"), [*rows, ("logits", builds.logits_agreement, "")])
    show_notes(builds.notes)
