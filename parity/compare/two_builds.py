"""Runs of two builds on the same tokens, layer against layer. The cuts may differ, and there is no PyTorch here."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Kind, Pipeline
from context_bins.contract.tensors import Array
from context_bins.results.table import Row
from parity import policy
from parity.compare.rows import OutputErrors, output_rows
from parity.history.fed import KINDS
from parity.history.shard_view import ShardView, any_rotary, view_shards
from parity.history.timeline import read_timeline
from parity.measure import decibels, relative_error
from parity.reference.batch import Tap, taps_of
from qnn_runner.trace import Trace


@dataclass(frozen=True, eq=False)
class BuildRun:
    build: str
    name: str
    bundle: Bundle
    views: list[ShardView]

    @classmethod
    def read(cls, build: str, name: str, bundle: Bundle, trace: Trace) -> "BuildRun":
        [conversation] = read_timeline(bundle, trace, {}).conversations
        return cls(build, name, bundle, view_shards(conversation, any_rotary(bundle)))

    @property
    def outputs(self) -> dict[Tap, ShardView]:
        """Those that any build has, however it is cut: keys, values and logits."""
        return {tap: view for view in self.views for tap in taps_of(view.graph) if tap.kind != "exit" or tap.is_logits}


@dataclass(frozen=True)
class Agreement:
    """In dB, for the tokens that went through one pipeline."""

    build: str
    pipeline: Pipeline
    cache: Mapping[Tap, float]
    logits: float

    @property
    def layers(self) -> list[int]:
        return list(dict.fromkeys(tap.layer for tap in self.cache))


@dataclass(frozen=True, eq=False)
class RunErrors:
    """A run against the other build's. Each array is [tokens, heads]."""

    run: BuildRun
    errors: Mapping[Tap, Array]
    known: Mapping[Tap, Array]

    def rows(self, tolerance: float) -> Iterator[Row]:
        for tap, view in self.run.outputs.items():
            error, tokens = self.errors[tap], np.arange(len(view.entry))
            output = OutputErrors(view, tap, tokens, self.known[tap], error, np.full(error.shape, tolerance), True)
            yield from output_rows(output, self.run.name, self.run.build)

    def agreements(self, over_tokens: Callable[..., Array]) -> Iterator[Agreement]:
        """`over_tokens` is the median or the maximum."""
        steps = self.run.views[0].conversation.steps
        for pipeline in dict.fromkeys(step.pipeline for step in steps):
            tokens = [token for step in steps if step.pipeline is pipeline for token in step.tokens]
            *cache, logits = (self._agreement(tap, tokens, over_tokens) for tap in self.errors)
            yield Agreement(self.run.build, pipeline, dict(zip(self.errors, cache, strict=False)), logits)

    def _agreement(self, tap: Tap, tokens: list[int], over_tokens: Callable[..., Array]) -> float:
        errors = self.errors[tap][tokens][self.known[tap][tokens].all(axis=1)]
        return decibels(over_tokens(errors, axis=0).max() if errors.size else 0)


def against(run: BuildRun, other: BuildRun, by_angles: Collection[Kind]) -> RunErrors:
    """The other run has the same tokens, and perhaps more."""
    errors, known, others = {}, {}, other.outputs
    for tap, view in run.outputs.items():
        ours, in_ours = view.tap(tap)
        theirs, in_theirs = (rows[: len(ours)] for rows in others[tap].tap(tap))
        if tap.kind in by_angles:
            ours, theirs = _inner_products(ours), _inner_products(theirs)
        errors[tap], known[tap] = relative_error(ours, theirs), in_ours & in_theirs
    return RunErrors(run, errors, known)


def kinds_in_another_basis(a: BuildRun, b: BuildRun) -> list[Kind]:
    """Keys or values that are unrelated in every layer, although the first layer's angles between tokens agree."""
    plain, angles = against(a, b, ()).errors, against(a, b, KINDS).errors
    rotated = []
    for kind in KINDS:
        taps = [tap for tap in plain if tap.kind == kind]
        is_unrelated = all(_typical(plain[tap]) > policy.UNRELATED for tap in taps)
        if is_unrelated and _typical(angles[taps[0]]) < policy.FIRST_LAYER_NOISE[4]:
            rotated.append(kind)
    return rotated


def _typical(errors: Array) -> float:
    return float(np.median(errors, axis=0).max())


def _inner_products(rows: Array) -> Array:
    """[tokens, heads, tokens], which no rotation changes."""
    return np.asarray(np.einsum("thc,uhc->thu", rows, rows[: policy.ENOUGH_TOKENS]))
