"""Notes on what a partial dump lacks."""

from collections.abc import Iterator, Sequence

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import input_roles, output_roles
from context_bins.findings import Finding
from context_bins.system.words import spans
from qnn_runner.trace import Trace

_MOST_STEPS = 100_000  # a stray folder may have any number


def omissions(bundle: Bundle, trace: Trace) -> Iterator[Finding]:
    if any(call.last_logits is not None for call in trace):
        yield Finding("The dump holds ids and logits alone. Steps are counted as if its prompts went in whole chunks.")
        return
    steps = {call.step for call in trace}
    absent = set(range(min(max(steps), _MOST_STEPS))) - steps
    if absent:
        yield Finding(f"Not checked: step(s) {spans(absent)} are not in the dump, nor what later steps took from them.")
    calls = {(call.step, call.graph.shard) for call in trace}
    shards = [shard for shard in range(1, bundle.shards + 1) if any((step, shard) not in calls for step in steps)]
    if shards:
        yield Finding(f"Not checked: shard(s) {spans(shards)} are missing from some or all steps.")
    inputs = [(c.step, role) for c in trace for role, spec in input_roles(c.graph) if spec.name not in c.inputs]
    if inputs:
        yield Finding(f"Not checked: the dump lacks inputs {_in_words(inputs)}. They were taken to be right.")
    outputs = [(c.step, role) for c in trace for role, spec in output_roles(c.graph) if spec.name not in c.outputs]
    if outputs:
        yield Finding(f"Not checked: the dump lacks outputs {_in_words(outputs)}.")


def _in_words(lacking: Sequence[tuple[int, str]]) -> str:
    roles = sorted({"cache" if role in ("key", "value") else role for _, role in lacking})
    return f"({', '.join(roles)}) in step(s) {spans(step for step, _ in lacking)}"
