"""`diff`: two dumps of one bundle against each other, in token order, with no checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import Finding, QnnRunnerError, Verdict, findings_json, verdict_of
from parity.compare.coverage import unchecked
from parity.compare.inputs.batches import Batching, read_shards
from parity.compare.inputs.entries import check_entry
from parity.compare.outputs.ladder import ran_in_float32
from parity.diagnosis.search import in_order
from parity.diagnosis.wrong_inputs import SYMPTOMS, explain_mismatches
from parity.history.shard_view import KINDS, ShardView, tap_specs
from parity.history.timeline import UNKNOWN, Conversation, conversations, fed_ids
from parity.measure import decibels, relative_error, scale_of
from parity.reference.forward import Tap
from parity.reference.rotary import Rotary
from qnn_runner.dump_reader import read_dump
from qnn_runner.feeds import Step

# With no reference there is no floor to measure. These lie below what healthy SmolLM2 runs accumulate.
_TOLERANCES = {"float32": 70.0, "float16": 25.0, "quantized": 5.0}


@dataclass(frozen=True)
class Difference:
    findings: list[Finding]
    notes: list[Finding]
    tolerance: float
    tokens: int  # how many were compared
    worst: dict[int, float]  # dB, by shard

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings)

    def to_json(self) -> dict[str, Any]:
        shards = [{"shard": shard, "worst": worst} for shard, worst in self.worst.items()]
        return findings_json(self.findings, self.notes) | {
            "tolerance": self.tolerance,
            "tokens": self.tokens,
            "shards": shards,
        }


def diff_dumps(bundle: Bundle, first: str | Path, second: str | Path, *, tolerance: float | None = None) -> Difference:
    """`tolerance` is the signal to noise in dB below which outputs differ. By default it follows the precision."""
    dumps = [read_dump(Path(folder), bundle) for folder in (first, second)]
    if tolerance is None:
        floats = "float32" if all(ran_in_float32(dump.trace) for dump in dumps) else "float16"
        tolerance = _TOLERANCES["quantized" if bundle.weight_bits else floats]
    comparison = _Comparison(bundle, (str(first), str(second)), 10 ** (-tolerance / 20))
    # A dump of outputs alone does not show its padding, and is taken to have the other's.
    ids = {call.step: fed for dump in dumps for call in dump.trace if (fed := fed_ids(call)) is not None}
    talks = [
        conversations(bundle, dump.trace, {} if any(call.inputs for call in dump.trace) else ids) for dump in dumps
    ]
    for a, b in zip(*talks, strict=False):
        comparison.add(a, b)
    if not comparison.worst and not comparison.findings:
        raise QnnRunnerError(f"{first} and {second} have no tensors of the same tokens. Record the same steps in both.")
    if len(talks[0]) != len(talks[1]):
        comparison.notes.append(Finding("Not checked: one dump has more conversations than the other."))
    notes = [*(note for dump in dumps for note in dump.notes), *comparison.notes]
    return Difference(in_order(comparison.findings), notes, tolerance, comparison.tokens, comparison.worst)


class _Comparison:
    def __init__(self, bundle: Bundle, names: tuple[str, str], tolerance: float) -> None:
        self._bundle, self._names, self._tolerance = bundle, names, tolerance
        self.findings: list[Finding] = []
        self.notes: list[Finding] = []
        self.worst: dict[int, float] = {}
        self.tokens = 0

    def add(self, a: Conversation, b: Conversation) -> None:
        count = self._same_ids(a, b)
        sides = [self._read(each, name) for each, name in zip((a, b), self._names, strict=True)]
        views = [(x.view, y.view) for x, y in zip(*sides, strict=True) if count]
        differences = in_order([found for pair in views for found in self._differences(*pair, count)])
        # What comes after a wrong input or output differs as a matter of course.
        if differences and in_order([*self.findings, differences[0]])[0] is differences[0]:
            self.findings.append(differences[0])
        self.tokens += count

    def _read(self, conversation: Conversation, name: str) -> list[Batching]:
        """Each dump must at least agree with itself: its inputs follow from its own outputs."""
        layered = next(graph for graph in self._bundle.graphs if graph.cache)
        unit = Rotary(np.zeros(layered.cos.shape[-1]) if layered.cos else np.array([1.0, 1e-3]))
        shards = read_shards(self._bundle, conversation, unit, self._bundle.settings.window)
        views = [shard.view for shard in shards]
        mismatches = [m for view in views for m in check_entry(view, views)]
        for finding in explain_mismatches(
            [*mismatches, *(m for shard in shards for m in shard.mismatches)], shards, SYMPTOMS
        ):
            self.findings.append(replace(finding, message=f"{name}: {finding.message}"))
        self.notes += [replace(note, message=f"{name}: {note.message}") for note in unchecked(shards)]
        return shards

    def _same_ids(self, a: Conversation, b: Conversation) -> int:
        count = min(len(a.ids), len(b.ids))
        differing = np.flatnonzero(
            (a.ids[:count] != b.ids[:count]) & (a.ids[:count] != UNKNOWN) & (b.ids[:count] != UNKNOWN)
        )
        if not len(differing):
            return count
        token = int(differing[0])
        message = f"Token {token} is {a.ids[token]} in one dump and {b.ids[token]} in the other. Comparing ends there."
        if token < min(a.prompt_length, b.prompt_length):
            graph, fix = a.step_of(token).pipeline.graphs[0], "Feed both the same prompt, template and tokenizer."
            self.findings.append(
                Finding(
                    message,
                    "prompt",
                    step=a.step_of(token).index,
                    graph=graph.kind,
                    shard=1,
                    tensor=graph.entry.name,
                    fix=fix,
                )
            )
        else:
            self.notes.append(Finding(f"{message} Two correct programs that sample do differ."))
        return token

    def _differences(self, a: ShardView, b: ShardView, count: int) -> Iterator[Finding]:
        """Each tensor's first difference, in execution order."""
        shard = a.graph.shard
        for pair in (pair for pair in _pairs(a, b, count) if pair.known.any()):
            steps = np.array([spec.encoding.scale if spec.encoding else 0 for spec in pair.specs])
            # Requantizing moves a value by a step or two, however small the value is.
            edge = 2 * steps * np.sqrt(pair.first.shape[-1]) / scale_of(pair.first)
            error = np.where(pair.known, relative_error(pair.second, pair.first), 0)
            self.worst[shard] = min(self.worst.get(shard, 200), decibels(error.max()))
            for token, head in np.argwhere(error > edge + (self._tolerance if pair.tap else 1e-3))[:1]:
                how_far = f"only {decibels(error[token, head])} dB at token {token}"
                yield _finding(a, a.conversation.step_of(token), pair.tap, pair.specs[head], how_far)


@dataclass(frozen=True)
class _Pair:
    """One tensor in both dumps, as [tokens, heads, channels]."""

    tap: Tap | None  # None for an input
    specs: list[TensorSpec]  # by head
    first: Array
    second: Array
    known: Array


def _pairs(a: ShardView, b: ShardView, count: int) -> Iterator[_Pair]:
    graph, turns = a.graph, [_turns(view, count) for view in (a, b)]
    fed = _has_positions(a, count) & _has_positions(b, count)
    # One host may add a constant to all positions, which turns every table and key alike.
    shift = turns[0][fed.argmax()] / turns[1][fed.argmax()]
    shift = shift / np.abs(shift) if fed.any() and _is_offset(shift) else np.ones_like(shift)
    for spec, part in ((graph.cos or graph.positions, np.real), (graph.sin, np.imag)):
        if spec:  # the column of ones makes the error absolute where a table is near zero
            first, second = (np.append(part(z), np.ones((count, 1)), 1)[:, None] for z in (turns[0], turns[1] * shift))
            yield _Pair(None, [spec], first, second, fed[:, None])
    for tap in [*(Tap(layer, kind) for layer in graph.layers for kind in KINDS), Tap(graph.layers.stop, "exit")]:
        (first, known_a), (second, known_b) = ([rows[:count] for rows in view.tap(tap)] for view in (a, b))
        second = _turned(second, shift) if tap.kind == "key" and graph.cos else second
        yield _Pair(tap, tap_specs(graph, tap), first, second, known_a & known_b)


def _turns(view: ShardView, count: int) -> Array:
    return np.asarray(view.cos[:count] + 1j * view.sin[:count] + 1e-30)


def _is_offset(shift: Array) -> bool:
    """An offset hardly turns the slowest pair. Exchanging cos and sin turns it by a right angle."""
    return bool(np.isfinite(shift).all() and abs(shift[-1] - 1) < 1)


def _turned(keys: Array, shift: Array) -> Array:
    pairs = len(shift)
    turned = (keys[..., :pairs] + 1j * keys[..., pairs : 2 * pairs]) * shift
    return np.concatenate((turned.real, turned.imag, keys[..., 2 * pairs :]), axis=-1)


def _has_positions(view: ShardView, count: int) -> Array:
    fed = np.zeros(len(view.entry), bool)
    for step, call in view.calls():
        fed[step.tokens] = any(spec and spec.name in call.inputs for spec in (call.graph.cos, call.graph.positions))
    return fed[:count]


def _finding(view: ShardView, step: Step, tap: Tap | None, spec: TensorSpec, how_far: str) -> Finding:
    graph = view.call(step).graph
    layers = graph.layers
    return Finding(
        f"The dumps first differ in `{spec.name}` of shard {graph.shard}: they agree to {how_far}.",
        origin="unknown" if tap else "host",
        step=step.index,
        graph=graph.kind,
        shard=graph.shard,
        layers=(max(tap.layer - 1, layers.start), min(tap.layer, layers[-1])) if tap and layers else None,
        tensor=spec.name,
        fix="`parity --dump` on each says which one is wrong, and why.",
    )
