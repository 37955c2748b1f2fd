"""A cache that was loaded before step 0, against what PyTorch makes of the tokens that it holds.

It may have been saved at another precision, or after a shift, so only rows unrelated to PyTorch's count.
"""

from collections.abc import Iterator

import numpy as np

from parity import policy
from parity.compare.inputs.mismatch import Mismatch
from parity.history.fed import port_at
from parity.history.reading import ConversationView
from parity.history.segments import segments_of
from parity.history.shard_view import ShardView
from parity.history.timeline import UNKNOWN
from parity.measure import relative_error
from parity.reference.batch import Tap, exit_tap
from parity.reference.forward import ShardByShard
from parity.reference.model import Reference


def check_loaded(reference: Reference, sequence: ConversationView) -> Iterator[Mismatch]:
    loaded = sequence.conversation.loaded
    if loaded is None:
        return
    count, first = len(loaded.ids), next(view for view in sequence.views if view.graph.cache)
    if (loaded.ids == UNKNOWN).any():
        if first.cache_known[..., :count].all() and first.graph.cache[0].layer == 0:
            yield _mismatch(
                first, Tap(0, "value"), f"has {count} open slots before any token, and not all hold a token"
            )
        return
    run, segments = ShardByShard(reference, loaded.ids), segments_of(sequence, count, reference.host_window)
    for view in sequence.views:
        expected = run.run(view.graph, segments)
        del expected[exit_tap(view.graph)]
        for tap, rows in expected.items() if view.cache_known[..., :count].all() else ():
            errors = relative_error(view.tap(tap)[0][:count], rows)
            if np.median(errors, axis=0).max() > policy.UNRELATED:
                yield _mismatch(view, tap, f"does not hold the {tap.kind}s of the {count} tokens that were loaded")
                break


def _mismatch(view: ShardView, tap: Tap, problem: str) -> Mismatch:
    step = view.conversation.steps[0]
    port = port_at(view.call(step).graph, tap.layer, tap.kind, 0)
    return Mismatch("loaded", view, step, (port.past or port.new).name, problem, tap.layer)
