"""The shards as their own twin: an app's ids through the same graphs, behind our host."""

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log, track
from parity.history.reading import ConversationView
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.scheduler import Scheduler


def twin_logits(sequence: ConversationView, tokens: Array) -> Array | None:
    """[tokens, vocabulary], or None if the shards cannot run here."""
    if not all(graph.source for graph in sequence.bundle.graphs):
        return None
    try:
        with OrtBackend() as backend:
            logits = _replayed(Scheduler(sequence.bundle, backend), sequence, tokens)
    except QnnRunnerError as error:
        log.info("The shards cannot be run here beside the dump: %s", error)
        return None
    return np.stack(logits) if len(logits) == len(tokens) else None


def _replayed(scheduler: Scheduler, sequence: ConversationView, tokens: Array) -> list[Array]:
    conversation, logits = sequence.conversation, []
    for step in track(conversation.steps, "Running the shards on the same ids"):
        ids = conversation.ids[step.tokens].tolist()
        in_chunks = len(ids) if step.pipeline.width > 1 else 0
        *_, rows = scheduler.replay(ids[:in_chunks], ids[in_chunks:], by_shard=False)
        logits += list(rows[np.isin(step.tokens[-len(rows) :], tokens)])
    return logits
