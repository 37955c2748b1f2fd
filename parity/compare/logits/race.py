"""Many hosts against the observed logits. Those that fall behind stop early, so hundreds cost a few dozen passes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.system.limits import memory_budget
from context_bins.system.progress import track
from parity.compare.logits.hosts import FaultyHost
from parity.compare.logits.replay import Replay
from parity.compare.logits.whole_run import WholeRun
from parity.history.fed import cache_shape
from parity.measure import is_nearer, typical

Family = Sequence[FaultyHost]  # variants of one cause
Results = dict[FaultyHost, Array]  # errors as `WholeRun.errors` gives them, for the tokens that each host reached

_HOSTS_AT_THE_HEAD = 64  # each has a row of the whole vocabulary
_COPIES_OF_A_CACHE = 16  # a step copies it, and the reference needs room too


def race(run: WholeRun, families: Sequence[Family], title: str) -> Results:
    """In as many heats as memory needs."""
    tokens = len(run.sequence.conversation.ids)
    cache_bytes = sum(4 * math.prod(cache_shape(view.graph, tokens)) for view in run.sequence.views)
    size = max(memory_budget() // (_COPIES_OF_A_CACHE * cache_bytes), 1)
    hosts, results = [host for family in families for host in family], Results()
    for first in range(0, len(hosts), size):
        heat = set(hosts[first : first + size])
        results |= _heat(run, [[host for host in family if host in heat] for family in families], title)
    return results


def _heat(run: WholeRun, families: Sequence[Family], title: str) -> Results:
    healthy = FaultyHost()
    running = [healthy, *(host for family in families for host in family)]
    replay, tokens = Replay(run.reference, run.sequence, run.weights, running), run.observed.tokens
    results = dict.fromkeys(running, run.healthy_errors[:0])
    for step in track([step for step in run.sequence.conversation.steps if step.start <= tokens[-1]], title):
        with np.errstate(all="ignore"):
            hidden = replay.advance(step)
            for index in np.flatnonzero(np.isin(tokens, step.tokens)).tolist():
                errors = _errors_at(run, replay, hidden, index, tokens[index] - step.start)
                # What a host has not yet done differently counts neither for it nor against it.
                errors |= {host: run.healthy_errors[index] for host in running if hidden[host] is hidden[healthy]}
                results |= {host: np.vstack((results[host], errors[host])) for host in running}
        yet_to_act = [host for host in running if hidden[host] is hidden[healthy]]
        running = [*yet_to_act, *_in_the_running(families, results, set(running) - set(yet_to_act), healthy)]
        if running == [healthy]:
            break
        replay.keep(set(running))
    del results[healthy]
    return results


def _errors_at(run: WholeRun, replay: Replay, hidden: Mapping[FaultyHost, Array], index: int, row: int) -> Results:
    distinct = list({id(rows): rows for rows in hidden.values()}.values())
    errors = []
    for first in range(0, len(distinct), _HOSTS_AT_THE_HEAD):
        logits = replay.logits(np.stack([rows[row] for rows in distinct[first : first + _HOSTS_AT_THE_HEAD]]))
        errors += list(np.stack([target.error_at(index, logits) for target in run.targets], axis=1))
    by_identity = dict(zip(map(id, distinct), errors, strict=True))
    return {host: by_identity[id(rows)] for host, rows in hidden.items()}


def _in_the_running(
    families: Sequence[Family], results: Results, acting: set[FaultyHost], healthy: FaultyHost
) -> list[FaultyHost]:
    """Those that the leader has not beaten. Where noise parts none, a family still thins out, down to its best."""
    errors = {host: results[host][:, 0] for host in (healthy, *acting)}
    typical_errors = {host: typical(each) for host, each in errors.items()}
    leader, kept = errors[min(errors, key=typical_errors.__getitem__)], []
    for family in families:
        unbeaten = [host for host in family if host in acting and not is_nearer(leader, errors[host])]
        places = math.ceil(2 * len(family) / max(len(leader), 1))
        kept += sorted(unbeaten, key=typical_errors.__getitem__)[:places]
    return kept
