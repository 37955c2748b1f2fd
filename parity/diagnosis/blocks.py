"""Placing a fault by the direction of its error, where the noise of quantized weights hides its size."""

from dataclasses import replace

from context_bins.findings import Finding, Origin
from parity.compare.comparison import ConversationResult
from parity.compare.outputs.directions import Block
from parity.compare.outputs.local import LocalCheck
from parity.diagnosis.faults import Fault, SearchState

_FIX = "Compare that block's weights in the export with the checkpoint's."


def with_deviant_blocks(found: SearchState, checked: ConversationResult) -> SearchState:
    """A fault that is known already gets a narrower place. Any other is new."""
    for check in checked.checks:
        shard = check.view.graph.shard
        if shard not in checked.blocks or found.has_given_up:
            continue
        block = checked.first_deviant(shard)
        known = next((fault for fault in found.faults if any(each.shard == shard for each in fault.graphs)), None)
        if known is None and block:
            graph = check.batches[0].graph
            found = found.recording(Fault(_at(block, _place(check, checked)), graphs=(graph,)))
        elif known and known.is_unexplained and known.finding.shard == shard:
            found = found.replacing(
                known, replace(known, finding=_narrowed(known.finding, block, checked.blocks[shard]))
            )
    return found


def _place(check: LocalCheck, checked: ConversationResult) -> Finding:
    """With source, it is the graph on the host that was weighed."""
    graph = check.batches[0].graph
    origin: Origin = "graph" if checked.targets.simulates else "unknown"
    return Finding("", origin, step=check.step_at(0).index, graph=graph.kind, shard=graph.shard, fix=_FIX)


def _at(block: Block, place: Finding) -> Finding:
    evidence = (
        f"The outputs after {block.module} hold {block.share:.2f} +- {block.spread:.2f} times what that block adds in "
        "PyTorch. With rounding alone it is near 1, as it is for the blocks before it."
    )
    if block.is_sharpness:
        evidence = (
            f"The outputs after {block.module} have moved {1 - block.share:.2f} +- {block.spread:.2f} times as far as "
            "doubling its scores moves them in PyTorch. With rounding alone that is near 0."
        )
    return replace(
        place,
        layers=(block.layer, block.layer),
        layer=block.layer,
        module=block.module,
        evidence=(*place.evidence, evidence),
    )


def _narrowed(finding: Finding, deviant: Block | None, blocks: list[Block]) -> Finding:
    if finding.layers is None or finding.module:
        return finding
    first, last = finding.layers
    if deviant:  # even a later one: keys or values that were wrong before it would have made their attention deviate
        return _at(deviant, finding)
    faint = [block.layer for block in blocks if block.is_below_noise and block.layer >= first]
    start = max(first, min([*faint, last - 1]))
    if start == first:
        return finding
    evidence = (*finding.evidence, "The blocks before those add what they do in PyTorch.")
    return replace(finding, layers=(start, last), evidence=evidence)
