"""A trace of one shard alone."""

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from parity.drive.tokens import RecordedRun, TokenPlan
from parity.reference.forward import FreeRun, ShardByShard
from parity.reference.model import Reference
from qnn_runner.backends.protocol import Backend
from qnn_runner.chat import stop_ids
from qnn_runner.scheduler import Scheduler
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import Recorder


def one_shard(bundle: Bundle, backend: Backend, reference: Reference, shard: int, plan: TokenPlan) -> RecordedRun:
    """The shard is fed from PyTorch, which also generates the tokens unless they are given."""
    generated = []
    if plan.given is None:
        limit = min(plan.limit, bundle.context - len(plan.prompt) + 1)
        generated = FreeRun(reference).greedy(plan.prompt, limit, stop_ids(bundle, load_tokenizer(bundle)))
    recorder = Recorder(backend)
    scheduler = Scheduler(bundle, recorder, plan.pipelines)
    steps = scheduler.plan(*plan.earlier) if plan.earlier else []
    steps += scheduler.plan(plan.prompt, plan.given or generated[:-1])
    before, segments = ShardByShard(reference, np.array(scheduler.ids)), FreeRun(reference).appending(scheduler.ids)
    for graph in steps[0].pipeline.graphs[: shard - 1]:
        before.run(graph, segments)
    scheduler.replay_shard(shard, steps, [before.entry[step.tokens] for step in steps])
    recorder.release()
    from_pytorch = "Its inputs and the generated tokens" if generated else "Its inputs"
    note = Finding(f"Only shard {shard} ran. {from_pytorch} are PyTorch's, so no limit is put on the KL.")
    known_ids = {step.index: step.padded(np.array(scheduler.ids)[step.tokens]) for step in steps}
    return RecordedRun(recorder.trace, plan.prompt, generated, [note], known_ids=known_ids)
