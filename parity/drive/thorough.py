"""`--thorough`: the runs that one prompt misses, and checks that hold whatever the model is."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.system.progress import track
from parity.compare.comparison import Judge
from parity.measure import FACTOR, decibels, relative_error
from parity.report.data import ExtraCheck
from qnn_runner.backends.protocol import Backend
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer, sample_prose
from qnn_runner.trace import Recorder

_NON_LATIN = "重力とは何ですか。Что такое тяготение? ما هي الجاذبية؟ गुरुत्व क्या है? 중력이란 🍎"

Turns = Sequence[tuple[list[int], list[int]]]  # each a prompt and the tokens that are decoded after it


def extra_runs(judge: Judge, backend: Backend) -> list[ExtraCheck]:
    bundle, checks = judge.bundle, []
    ids, foreign = _material(bundle)
    for name, turns in track(dict(_runs(bundle, ids, foreign)).items(), "Further runs"):
        recorder, judge.diagnosis.run = Recorder(backend), name
        _replay(bundle, recorder, turns)
        judged = judge.trace(recorder.trace)
        worst = min((shard.local for each in judged for shard in each.shards if shard.local is not None), default=200.0)
        checks.append(ExtraCheck(name, not any(each.has_fault for each in judged), worst))
    return checks + list(_invariants(judge, backend, ids))


def _material(bundle: Bundle) -> tuple[list[int], list[int]]:
    """A context's worth of ids, and some in other scripts. With no tokenizer, random ones stand in."""
    random = np.random.default_rng(0).integers(bundle.vocabulary, size=bundle.context).tolist()
    if (tokenizer := load_tokenizer(bundle)) is None:
        return random, []
    prose = tokenizer.encode(sample_prose())
    return np.resize(prose, bundle.context).tolist(), tokenizer.encode(_NON_LATIN)


def _longest_prompt(bundle: Bundle) -> int:
    return max(pipeline.width for pipeline in bundle.pipelines)


def _runs(bundle: Bundle, ids: list[int], foreign: list[int]) -> Iterator[tuple[str, Turns]]:
    chunk, room = _longest_prompt(bundle), max(each.slots for each in bundle.pipelines) + 1
    room = max(room, min(chunk, bundle.context))
    for length in (1, chunk - 1, chunk, chunk + 1, 2 * chunk + 1):
        if 0 < length <= room:
            yield f"a prompt of {length} token(s)", [(ids[:length], ids[length : min(length + 2, room)])]
    if (part := min(room // 5, 12)) > 0:
        yield (
            "a second turn",
            [(ids[:part], ids[part : part + 2]), (ids[part + 2 : 2 * part + 2], ids[2 * part + 2 : 2 * part + 3])],
        )
    for pipeline in bundle.pipelines:
        smaller = [
            each.slots for each in bundle.pipelines if each.width == pipeline.width and each.slots < pipeline.slots
        ]
        if smaller:  # it takes over at the first token that those have no room for
            start = max(smaller) + 1
            turn = (ids[start : start + 2], []) if pipeline.width > 1 else ([], ids[start : start + 1])
            yield f"the {pipeline.graphs[0].kind} graphs of context {pipeline.context}", [(ids[:start], []), turn]
    yield "a full context", [(ids[: max(room - 3, 1)], ids[max(room - 3, 1) : room])]
    if foreign := foreign[:room]:
        yield "non-Latin text", [(foreign[:-1] or foreign, foreign[1:][-1:])]


def _replay(bundle: Bundle, backend: Backend, turns: Turns) -> Array:
    scheduler = Scheduler(bundle, backend)
    return np.concatenate([rows for prompt, decoded in turns for rows in scheduler.replay(prompt, decoded)])


def _invariants(judge: Judge, backend: Backend, ids: list[int]) -> Iterator[ExtraCheck]:
    bundle = judge.bundle
    ids = ids[: min(_longest_prompt(bundle) - 1, 6)]
    if len(ids) < 2:
        return
    plain, other = _replay(bundle, backend, [(ids, [])]), (ids[-1] + 1) % bundle.vocabulary
    padded = replace(bundle, settings=replace(bundle.settings, pad_id=other or 1))
    pairs = {
        "prefill equals decoding": (_replay(bundle, backend, [(ids[:1], ids[1:])])[-len(plain) :], plain),
        "padding changes nothing": (_replay(padded, backend, [(ids, [])]), plain),
        "later tokens change nothing": (_replay(bundle, backend, [([*ids[:-1], other], [])])[:-1], plain[:-1]),
    }
    # Either side may be as far from the truth as a healthy run is.
    allowed = 2 * FACTOR * judge.accumulated_floor(ids)
    for name, (changed, unchanged) in pairs.items():
        if len(unchanged):
            error = float(relative_error(changed, unchanged).max())
            yield ExtraCheck(name, error <= allowed, decibels(error))
            if error > allowed and not judge.diagnosis.findings:
                evidence = f"The logits agree to {decibels(error)} dB, where noise allows {decibels(allowed)} dB."
                judge.diagnosis.run = ""
                judge.diagnosis.add([Finding(f"The check that {name} fails.", evidence=(evidence,))], [])
