"""Saying what a partial dump or a short run left unchecked."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Pipeline, input_roles, output_roles
from context_bins.findings import Finding
from parity.compare.inputs.batches import Batching


def unchecked(batchings: Sequence[Batching]) -> Iterator[Finding]:
    conversation = batchings[0].view.conversation
    present = {step.index for step in conversation.steps}
    if absent := [
        index
        for index in range(0 if conversation.steps[0].start else min(present), max(present))
        if index not in present
    ][:10000]:
        yield Finding(f"Not checked: step(s) {spans(absent)} are not in the dump, nor what later steps took from them.")
    if shards := [each.view.graph.shard for each in batchings if sum(1 for _ in each.view.calls()) < len(present)]:
        yield Finding(f"Not checked: shard(s) {spans(shards)} are missing from some or all steps.")
    for side, lacking in _missing_tensors(batchings).items():
        if lacking:
            steps, roles = spans(step for step, _ in lacking), ", ".join(sorted({role for _, role in lacking}))
            assumed = " They were taken to be right." if side == "inputs" else ""
            yield Finding(f"Not checked: the dump lacks {side} ({roles}) in step(s) {steps}.{assumed}")
    if skipped := [
        step.index for each in batchings for step in each.skipped if not any(m.step is step for m in each.mismatches)
    ]:
        yield Finding(f"Not checked: outputs in step(s) {spans(skipped)}, whose inputs are not all known.")


def unused_graphs(bundle: Bundle, seen: Collection[Pipeline]) -> Iterator[Finding]:
    if unused := [
        f"{each.graphs[0].kind} graphs of context {each.context}" for each in bundle.pipelines if each not in seen
    ]:
        yield Finding(
            f"Not checked: no step used the {', the '.join(unused)}.", fix="A run with --thorough reaches them."
        )


def _missing_tensors(batchings: Sequence[Batching]) -> dict[str, set[tuple[int, str]]]:
    missing: dict[str, set[tuple[int, str]]] = {"inputs": set(), "outputs": set()}
    for batching in batchings:
        for step, call in batching.view.calls():
            for side, roles, tensors in (("inputs", input_roles, call.inputs), ("outputs", output_roles, call.outputs)):
                absent = {role for role, spec in roles(call.graph) if spec.name not in tensors}
                missing[side] |= {(step.index, "cache" if role in ("key", "value") else role) for role in absent}
    return missing


def spans(numbers: Iterable[int]) -> str:
    """[0, 1, 2, 5] -> "0-2, 5" """
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
