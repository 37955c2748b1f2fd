"""The runs that one prompt misses, and pairs of runs that must agree whatever the model is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from parity import policy
from parity.drive.tokens import TokenPlan, prose_ids
from qnn_runner.backends.fit import Fit
from qnn_runner.backends.protocol import Backend
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import Trace

_NON_LATIN = "重力とは何ですか。Что такое тяготение? ما هي الجاذبية؟ गुरुत्व क्या है? 중력이란 🍎"
_LONGEST_TURN, _INVARIANT_TOKENS = 12, 6
_OF_OTHER_GRAPHS = 16  # tokens


@dataclass(frozen=True)
class Invariant:
    """Logits that a change must leave as they are."""

    name: str
    ids: list[int]
    changed: Array
    unchanged: Array


def run_on_prose(bundle: Bundle) -> TokenPlan:
    """As one prompt, which is the cheapest way to more tokens."""
    room = max(pipeline.context for pipeline in bundle.pipelines if pipeline.width == _widest(bundle))
    return TokenPlan(prose_ids(bundle, min(policy.ENOUGH_TOKENS, room)), [])


def other_graphs(bundle: Bundle, trace: Trace, is_cheap: bool, ids: Sequence[int] = ()) -> dict[str, TokenPlan]:
    """Two short turns, of `ids` or of prose, for each pipeline that the trace has not used.

    A prompt of one chunk leaves the cache inputs of its graphs untried, so where a run `is_cheap` they get one too.
    """
    first_step = min(call.step for call in trace)
    used = {call.graph for call in trace if call.step > first_step or not (is_cheap and call.graph.room)}
    plans = {}
    for pipeline in (pipeline for pipeline in bundle.pipelines if used.isdisjoint(pipeline.graphs)):
        count = min(_OF_OTHER_GRAPHS, max(pipeline.slots + 1, pipeline.width))
        tokens = list(ids[:count]) or prose_ids(bundle, count)
        first = min(len(tokens) // 2, pipeline.slots)
        earlier = (tokens[:first], ()) if first else None
        plans[pipeline.label] = TokenPlan(tokens[first:], [], pipelines=[pipeline], earlier=earlier)
    return plans


def runs_are_cheap(bundle: Bundle, backend: Backend) -> bool:
    """A prompt call takes the emulator half a minute for the smallest real model, and a disk longer."""
    return not backend.emulated and Scheduler(bundle, backend).fit is not Fit.FROM_DISK


def invariants(bundle: Bundle, backend: Backend) -> list[Invariant]:
    ids = prose_ids(bundle, min(_widest(bundle) - 1, _INVARIANT_TOKENS))
    if len(ids) < 2:
        return []
    other = (ids[-1] + 1) % bundle.vocabulary
    other_pads = replace(bundle, settings=replace(bundle.settings, pad_id=other or 1))
    plain = _replay(bundle, backend, ids, [])
    decoded = _replay(bundle, backend, ids[:1], ids[1:])
    padded = _replay(other_pads, backend, ids, [])
    other_end = _replay(bundle, backend, [*ids[:-1], other], [])
    every = [
        Invariant("prefill equals decoding", ids, decoded[-len(plain) :], plain),
        Invariant("padding changes nothing", ids, padded, plain),
        Invariant("later tokens change nothing", ids, other_end[:-1], plain[:-1]),
    ]
    return [invariant for invariant in every if len(invariant.unchanged)]


def _widest(bundle: Bundle) -> int:
    return max(pipeline.width for pipeline in bundle.pipelines)


def thorough_runs(bundle: Bundle) -> Iterator[tuple[str, TokenPlan]]:
    """Each under words that complete "the run with ..."."""
    ids, chunk = prose_ids(bundle, bundle.context), _widest(bundle)
    room = max(max(each.slots for each in bundle.pipelines) + 1, min(chunk, bundle.context))
    for length in (1, chunk - 1, chunk, chunk + 1, 2 * chunk + 1):
        if 0 < length <= room:
            yield f"a prompt of {length} token(s)", TokenPlan(ids[:length], ids[length : min(length + 2, room)])
    turn = min(room // 5, _LONGEST_TURN)
    if turn:
        first, second = ids[: turn + 2], ids[turn + 2 : 2 * turn + 3]
        yield "a second turn", TokenPlan(second[:turn], second[turn:], earlier=(first[:turn], first[turn:]))
    yield from _larger_contexts(bundle, ids)
    prompt_length = max(room - 3, 1)
    yield "a full context", TokenPlan(ids[:prompt_length], ids[prompt_length:room])
    if tokenizer := load_tokenizer(bundle):
        foreign = tokenizer.encode(_NON_LATIN)[:room]
        prompt_length = max(len(foreign) - 1, 1)
        yield "non-Latin text", TokenPlan(foreign[:prompt_length], foreign[prompt_length:])


def _larger_contexts(bundle: Bundle, ids: list[int]) -> Iterator[tuple[str, TokenPlan]]:
    """Each pipeline takes over at the first token that the smaller ones of its width have no room for."""
    for pipeline in bundle.pipelines:
        of_its_width = [each.slots for each in bundle.pipelines if each.width == pipeline.width]
        smaller = [slots for slots in of_its_width if slots < pipeline.slots]
        if smaller:
            start = max(smaller) + 1
            prompt, decoded = (ids[start : start + 2], []) if pipeline.width > 1 else ([], ids[start : start + 1])
            yield f"a change to {pipeline.label}", TokenPlan(prompt, decoded, earlier=(ids[:start], []))


def _replay(bundle: Bundle, backend: Backend, prompt: list[int], decoded: list[int]) -> Array:
    return np.concatenate([*Scheduler(bundle, backend).replay(prompt, decoded)])
