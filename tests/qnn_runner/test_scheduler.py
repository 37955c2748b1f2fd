import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from qnn_runner import OrtBackend, QnnRunnerError, Scheduler, open_bundle
from qnn_runner.trace import Recorder
from tests.support.models import some_ids, true_greedy, true_logits


@st.composite
def shapes(draw):
    context = draw(st.integers(2, 40))
    return draw(st.integers(1, context - 1)), context, draw(st.integers(1, context))


@given(shape=shapes(), shards=st.integers(1, 4), kind=st.sampled_from(["llama3", "neox"]), by_shard=st.booleans())
@example(shape=(16, 32, 32), shards=2, kind="llama3", by_shard=False)  # chunk = head size, prompt = context
@example(shape=(7, 20, 20), shards=3, kind="neox", by_shard=True)  # the last chunk does not fit
def test_any_shape_equals_transformers(exported, checkpoint, shape, shards, kind, by_shard):
    chunk, context, prompt = shape
    ids, bundle = some_ids(context, prompt), open_bundle(exported(kind, shards, chunk, context))
    with OrtBackend(1) as backend:
        rows = list(Scheduler(bundle, backend).replay(ids[:prompt], ids[prompt:], by_shard))
    np.testing.assert_allclose(np.concatenate(rows), true_logits(checkpoint(kind), ids), atol=2e-4)


@given(cuts=st.lists(st.integers(1, 31), min_size=2, max_size=6, unique=True).map(sorted), back=st.integers(0, 31))
def test_turns_and_rewinds_share_one_cache(exported, checkpoint, cuts, back):
    ids, other = some_ids(32), some_ids(32, seed=1)
    with OrtBackend(1) as backend:
        scheduler = Scheduler(open_bundle(exported()), backend)
        for start, stop in zip([0, *cuts], cuts, strict=False):
            half = (start + stop + 1) // 2
            list(scheduler.replay(ids[start:half], ids[half:stop]))
        scheduler.rewind(kept := min(back, cuts[-1]))
        logits = scheduler.prefill(other[kept:])
    np.testing.assert_allclose(logits, true_logits(checkpoint(), ids[:kept] + other[kept:])[-1], atol=2e-4)


@given(prompt=st.integers(1, 32), turn=st.integers(1, 32), by_shard=st.booleans())
@example(prompt=16, turn=32, by_shard=False)  # a chunk fills a smaller context exactly
def test_the_smallest_context_that_fits_runs(exported, checkpoint, prompt, turn, by_shard):
    ids, turn = some_ids(32), max(prompt, turn)
    with Recorder(OrtBackend(1)) as recorder:
        scheduler = Scheduler(open_bundle(exported("qwen2", smaller_contexts=(11, 16))), recorder)
        rows = list(scheduler.replay(ids[:prompt], ids[prompt:turn], by_shard))
        rows += scheduler.replay(ids[turn:], [], by_shard) if turn < 32 else []
    np.testing.assert_allclose(np.concatenate(rows), true_logits(checkpoint("qwen2"), ids), atol=2e-4)
    first = [call for call in recorder.trace if call.graph.shard == 1]
    for call, start in zip(first, np.cumsum([0, *(len(call.rows) for call in first)]), strict=False):
        assert call.graph.context == next(size for size in (11, 16, 32) if size >= start + call.graph.width)


def test_schedulers_can_share_a_backend(exported, checkpoint):
    with OrtBackend(1) as backend:
        runs = [Scheduler(open_bundle(exported(kind)), backend).generate(some_ids(11), 4) for kind in ("llama", "neox")]
        first, second = zip(*zip(*runs, strict=True), strict=True)
    assert [list(first), list(second)] == [true_greedy(checkpoint(kind), some_ids(11), 4) for kind in ("llama", "neox")]


def drain(tokens):
    ids = []
    try:
        while True:
            ids.append(next(tokens))
    except StopIteration as end:
        return ids, end.value


def test_each_reason_to_stop(exported, checkpoint):
    prompt, bundle = some_ids(27), open_bundle(exported())
    expected = true_greedy(checkpoint(), prompt, 6)
    with OrtBackend() as backend:
        assert drain(Scheduler(bundle, backend).generate(prompt, 3)) == (expected[:3], "length")
        assert drain(Scheduler(bundle, backend).generate(prompt, 99)) == (expected, "context")
        assert drain(Scheduler(bundle, backend).generate(prompt, 9, stop_ids={expected[0]})) == (expected[:1], "eos")


@pytest.mark.parametrize(("ids", "words"), [([], "no tokens"), ([1] * 33, "too long"), ([384], "384"), ([-1], "-1")])
def test_bad_prompts_are_refused(exported, ids, words):
    with pytest.raises(QnnRunnerError, match=words):
        Scheduler(open_bundle(exported()), OrtBackend()).prefill(ids)


def test_the_trace_is_exactly_what_was_fed(exported):
    fed = []

    class Spy(OrtBackend):
        def run(self, calls):
            super().run(calls)
            fed.append({name: self._buffers[buffer].copy() for name, buffer in calls[0].buffers.items()})

    with Recorder(Spy()) as recorder:
        scheduler = Scheduler(open_bundle(exported()), recorder)
        for _ in range(2):
            list(scheduler.replay(some_ids(10), [7, 8]))
    assert len(fed) == len(recorder.trace) == 16
    for call, tensors in [*zip(recorder.trace, fed, strict=True)][::-1]:
        assert {*call.inputs, *call.outputs} == set(tensors)
        for name, value in {**call.inputs, **call.outputs}.items():
            np.testing.assert_array_equal(value, tensors[name])
