"""`diff`: two dumps of one bundle against each other, in token order, with no checkpoint and no PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import GLOBAL, SLIDING
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, Verdict
from context_bins.results.bundle_rows import bundle_rows, graphs_left_out
from context_bins.results.table import GraphId, Row, Subject, Table
from context_bins.system.words import numbered
from parity import policy
from parity.causes.registry import WITHOUT_PYTORCH, catalogue
from parity.compare.inputs.batches import batch_shards
from parity.compare.inputs.entries import check_entry
from parity.compare.outputs.dead import first_dead_output
from parity.compare.outputs.targets import hides_its_weights, ran_in_float32
from parity.compare.rows import OutputErrors, output_rows, unread_file_rows
from parity.compare.two_dumps import Pair, pair_up
from parity.diagnosis.order import in_order, is_before
from parity.diagnosis.wrong_inputs import explain_mismatches
from parity.history.fed import fed_ids, witnesses
from parity.history.loaded import Loaded, opened_before_any_token
from parity.history.omissions import omissions
from parity.history.shard_view import ShardView, any_rotary, view_shards
from parity.history.timeline import UNKNOWN, Timeline, read_timeline
from parity.measure import decibels, error_of
from parity.reference.batch import Precision
from parity.report.words import difference
from qnn_runner.dump_reader import Dump, read_dump

_NO_RESULT = Row.blocked(
    Subject("run", "as a whole"), "No shard's result is in both dumps.", "Dump the outputs of the same steps in both."
)


@dataclass(frozen=True)
class Difference:
    findings: list[Finding]
    notes: list[Finding]
    tolerance: float
    tokens: int  # how many were compared
    worst: dict[int, float]  # dB, by shard
    coverage: Table = field(default_factory=Table)

    @property
    def verdict(self) -> Verdict:
        return self.coverage.verdict

    def to_json(self) -> dict[str, Any]:
        return self.coverage.to_json(self.findings, self.notes) | {
            "tolerance": self.tolerance,
            "tokens": self.tokens,
            "shards": [{"shard": shard, "worst": worst} for shard, worst in self.worst.items()],
        }


@dataclass(frozen=True)
class _Side:
    """One dump, and what is wrong with it in itself."""

    conversations: list[list[ShardView]]
    rows: list[Row]
    notes: list[Finding]


@dataclass(frozen=True)
class _Shared:
    """One conversation, for as long as both dumps feed the same ids."""

    pairs: list[Pair]
    tokens: int
    parting: Finding | None  # where the ids differ
    is_whole: bool  # neither dump has tokens or outputs that the other lacks, before they part


def diff_dumps(bundle: Bundle, first: str | Path, second: str | Path, *, tolerance: float | None = None) -> Difference:
    """`tolerance` is the signal to noise in dB below which outputs differ. By default it follows the precision."""
    dumps = {name: read_dump(Path(name), bundle) for name in (str(first), str(second))}
    same, different = _tolerances(bundle, list(dumps.values())) if tolerance is None else (tolerance, tolerance)
    ids = {call.step: fed for dump in dumps.values() for call in dump.trace if (fed := fed_ids(call)) is not None}
    a, b = (_read_side(bundle, name, dumps[name], ids) for name in (str(first), str(second)))
    shared = [_share(*views) for views in zip(a.conversations, b.conversations, strict=False)]
    pairs = [pair for each in shared for pair in each.pairs]
    partings = [each.parting for each in shared if each.parting]
    tokens = sum(each.tokens for each in shared)

    table = Table().with_rows([*bundle_rows(bundle), *graphs_left_out(bundle.graphs), *a.rows, *b.rows])
    is_whole = len(a.conversations) == len(b.conversations) and all(each.is_whole for each in shared)
    table = table.with_rows(_of_the_tokens(partings, tokens, is_whole))
    table = table.with_rows(row for pair in pairs for row in _pair_rows(pair, error_of(same), error_of(different)))
    if not table.faults and not any(pair.tap and pair.tap.kind == "exit" for pair in pairs):
        table = table.with_rows([_NO_RESULT])

    findings = [*table.findings, *_first_difference(pairs, error_of(different), table.findings)]
    notes = [*a.notes, *b.notes, *(each for each in partings if each.origin != "prompt")]
    return Difference(in_order(findings), notes, same, tokens, _worst_by_shard(pairs), table)


def _tolerances(bundle: Bundle, dumps: Sequence[Dump]) -> tuple[float, float]:
    """The dB from which outputs are the same, and the dB below which they differ."""
    if bundle.weight_bits or hides_its_weights(bundle):
        return policy.SAME_DECIBELS["float16"], policy.QUANTIZED_DECIBELS
    floats = Precision.of(bundle, "float32" if all(ran_in_float32(dump.trace) for dump in dumps) else "float16").floats
    return policy.SAME_DECIBELS[floats], policy.SAME_DECIBELS[floats]


def _read_side(bundle: Bundle, name: str, dump: Dump, ids: Mapping[int, Array]) -> _Side:
    """Each dump must at least agree with itself: its inputs follow from its own outputs, and those are numbers."""
    # A dump of outputs alone does not show its padding, and is taken to have the other's.
    known_ids = {} if any(call.inputs for call in dump.trace) else ids
    timeline = read_timeline(bundle, dump.trace, known_ids)
    if loaded := _loaded_past(timeline):
        timeline = read_timeline(bundle, dump.trace, known_ids, loaded)
    conversations = [view_shards(conversation, any_rotary(bundle)) for conversation in timeline.conversations]
    findings, notes = list[Finding](), list(omissions(bundle, dump.trace))
    for views in conversations:
        shards = batch_shards(bundle, views, {GLOBAL: bundle.settings.window, SLIDING: bundle.settings.sliding_window})
        mismatches = [each for shard in shards for each in (*check_entry(shard.view, views), *shard.mismatches)]
        explained = explain_mismatches(mismatches, shards, catalogue(WITHOUT_PYTORCH))
        findings += explained.findings
        notes += explained.notes
    dead = first_dead_output(dump.trace, timeline)
    if dead and not any(is_before(finding, dead) for finding in findings):
        findings.append(dead)

    def named(found: Sequence[Finding]) -> list[Finding]:
        return [replace(each, message=f"{name}: {each.message}") for each in found]

    rows = [Row.with_findings(Subject("run", name), named(findings)), *unread_file_rows(dump.unread, name)]
    if timeline.unplaced:
        message = f"{name}: nothing shows which tokens {numbered('step', timeline.unplaced)} fed."
        rows.append(Row.blocked(Subject("tokens", name), message, "Dump the mask too, or every step."))
    return _Side(conversations, rows, [*dump.notes, *named(notes)])


def _loaded_past(timeline: Timeline) -> Loaded | None:
    """With no model, a past at step 0 is taken to be meant unless the positions start at 0."""
    if not timeline.conversations:
        return None
    first = timeline.conversations[0]
    step = first.steps[0]
    rope_rows = witnesses(first.calls_of(step), None, None).rope_rows
    is_at_zero = (
        rope_rows is not None
        and np.abs(np.array_split(rope_rows[step.rows[0]], 2)[-1]).max(initial=0) < policy.SAME_ROPE_ROW
    )
    return None if is_at_zero else opened_before_any_token(step, first.calls_of(step))


def _share(first: Sequence[ShardView], second: Sequence[ShardView]) -> _Shared:
    a, b = first[0].conversation, second[0].conversation
    count = min(len(a.ids), len(b.ids))
    ids = a.ids[:count], b.ids[:count]
    differing = np.flatnonzero((ids[0] != ids[1]) & (ids[0] != UNKNOWN) & (ids[1] != UNKNOWN))
    other_pasts = (a.lineage.parents[:count] != b.lineage.parents[:count]) | (
        a.lineage.held[:count] != b.lineage.held[:count]
    )
    parting = None
    if other_pasts.any() and not (differing.size and differing[0] <= other_pasts.argmax()):
        count = int(other_pasts.argmax())
        parting = Finding(
            f"From token {count} on, the two programs keep other tokens in the cache. Comparing ends there."
        )
    elif differing.size:
        count = int(differing[0])
        step = a.step_of(count)
        message = f"Token {count} is {a.ids[count]} in one dump and {b.ids[count]} in the other. Comparing ends there."
        parting = Finding(f"{message} Two correct programs that sample do differ.")
        if count < min(a.prompt_length, b.prompt_length):
            graph, fix = step.pipeline.graphs[0], "Feed both the same prompt, template and tokenizer."
            tensor = graph.entry.name
            parting = Finding(message, "prompt", step=step.index, graph=graph.kind, shard=1, tensor=tensor, fix=fix)
    pairs = [pair for views in zip(first, second, strict=True) for pair in pair_up(*views, count)] if count else []
    is_whole = (parting is not None or len(a.ids) == len(b.ids)) and not any(pair.is_in_one_alone for pair in pairs)
    return _Shared([pair for pair in pairs if pair.known.any()], count, parting, is_whole)


def _beyond(pair: Pair, tolerance: float) -> Array:
    """Each token and head at which the dumps differ."""
    return np.argwhere(pair.error > pair.requantizing + (tolerance if pair.tap else policy.SAME_TABLES))


def _first_difference(pairs: Sequence[Pair], tolerance: float, others: Sequence[Finding]) -> list[Finding]:
    """What comes after a wrong input or output differs as a matter of course."""
    differences = [_difference(pair, *where) for pair in pairs for where in _beyond(pair, tolerance)[:1]]
    return [first for first in in_order(differences)[:1] if not any(is_before(other, first) for other in others)]


def _difference(pair: Pair, token: int, head: int) -> Finding:
    step, spec, tap = pair.view.conversation.step_of(token), pair.specs[head], pair.tap
    graph = pair.view.call(step).graph
    layers = graph.layers
    return Finding(
        f"The dumps first differ in `{spec.name}` of shard {graph.shard}: by "
        f"{difference(pair.error[token, head])} at token {token}.",
        origin="unknown" if tap else "host",
        step=step.index,
        graph=graph.kind,
        shard=graph.shard,
        layers=(max(tap.layer - 1, layers.start), min(tap.layer, layers[-1])) if tap and layers else None,
        tensor=spec.name,
        fix="`parity --dump` on each says which one is wrong, and why.",
    )


def _of_the_tokens(partings: Sequence[Finding], count: int, is_whole: bool) -> Iterator[Row]:
    yield Row.with_findings(Subject("tokens", "of the prompts"), [each for each in partings if each.origin == "prompt"])
    if partings:
        yield Row.left_out(Subject("tokens", "after they part"), f"only the {count} tokens before their ids part")
    if not is_whole:
        yield Row.left_out(Subject("run", "in one dump alone"), "only the steps and outputs that both dumps have")


def _pair_rows(pair: Pair, same: float, different: float) -> Iterator[Row]:
    """Outputs pass up to the error `same`, and fail beyond `different`. Between the two, nothing can be said."""
    if pair.tap is None:
        tables = Subject("input", pair.specs[0].name, GraphId.of(pair.view.graph))
        yield Row(tables, "failed" if _beyond(pair, different).size else "passed")
        return
    is_undecided = _beyond(pair, same).size and not _beyond(pair, different).size
    if is_undecided:
        yield Row.blocked(
            Subject("output", "of quantized graphs"),
            f"Some outputs agree to less than {decibels(same)} dB. Two healthy runs of quantized graphs can be that "
            "far apart, and so can a broken one.",
            "`parity --dump` on each measures the noise. If you know it, give --tolerance.",
        )
    tolerance = pair.requantizing + (different if is_undecided else same)
    yield from output_rows(
        OutputErrors(pair.view, pair.tap, np.arange(len(pair.known)), pair.known, pair.error, tolerance)
    )


def _worst_by_shard(pairs: Sequence[Pair]) -> dict[int, float]:
    worst: dict[int, float] = {}
    for pair in (pair for pair in pairs if pair.tap):
        shard, signal = pair.view.graph.shard, decibels(pair.error.max())
        worst[shard] = min(worst.get(shard, signal), signal)
    return worst
