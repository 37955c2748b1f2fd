"""Notes on how a trace was read, and what was assumed."""

from collections.abc import Iterator

from context_bins.contract.graphs import Graph
from context_bins.findings import Finding
from context_bins.system.words import listed
from parity.basis.rebased import Basis, basis_of
from parity.compare.comparison import Comparison
from parity.compare.inputs.entries import interleaved_steps
from parity.compare.outputs.targets import hides_its_weights
from parity.history.omissions import omissions
from parity.summary.host import notes_on_the_host

_OTHER_BASIS = (
    "The logits agree with PyTorch although the hidden states do not at all, so the shards work in a rotated basis "
    "(as SpinQuant makes them). Only the inputs and the logits were judged."
)
_INTERLEAVED = Finding(
    "A zero follows every id of the prompt. If that is not meant, int64 ids were written into an int32 tensor."
)


def notes_on_the_dump(comparison: Comparison) -> Iterator[Finding]:
    history = comparison.history
    yield from omissions(history.bundle, history.trace)
    if history.known_ids:
        count = len(history.known_ids)
        yield Finding(f"The ids of {count} step(s) are not in the dump, and were recovered from shard 1's outputs.")
    if any(call.float_ids for call in history.trace):
        yield Finding("The dump holds the ids as floats. They were read as whole numbers.")
    yield from notes_on_the_host([checked.sequence for checked in comparison.conversations])
    for checked in comparison.conversations:
        if interleaved_steps(checked.sequence.views[0]) and not checked.mismatches:
            yield _INTERLEAVED


def _on_the_basis(basis: Basis) -> Finding:
    by_class = {
        "hidden state": [basis.hidden] if basis.hidden else [],
        "keys": basis.keys.values(),
        "values": basis.values.values(),
    }
    kinds = {name: next(iter(maps)).kind for name, maps in by_class.items() if maps}
    how = "rotated" if any("rotation" in kind for kind in kinds.values()) else "scaled"
    message = f"The shards work in a {how} basis, and were judged in it: "
    message += f"{listed([f'the {name} by {kind}' for name, kind in kinds.items()])}."
    if basis.is_fitted:
        message += " That was fitted, so errors below those of fp16 do not show."
    if basis.is_partial:
        message += " With so few tokens, it tests their lengths and angles, and leaves the rest to the later outputs."
    return Finding(message, values=kinds)


def notes_on_assumptions(comparison: Comparison) -> Iterator[Finding]:
    if (basis := basis_of(comparison.history.reference)).maps:
        yield _on_the_basis(basis)
    if any(checked.drift.in_another_basis for checked in comparison.conversations):
        yield Finding(_OTHER_BASIS)
    if hides_its_weights(comparison.history.bundle) and comparison.conversations:
        message = f"Nothing says how the binaries are quantized. They were judged as {comparison.targets.precision}."
        yield Finding(message, fix="State it with --precision.")
    for checked in comparison.conversations:
        noisy = [check.view.graph for check in checked.checks if not (check.passes or checked.has_failed(check))]
        yield from map(_on_another_recipe, noisy)


def _on_another_recipe(graph: Graph) -> Finding:
    return Finding(
        f"{graph.title} is a little noisier than our own rounding of its weights. Mixed precision, another "
        "quantizer or a little clipping would explain that, and the tolerance allows for them.",
        shard=None if graph.parts else graph.shard,
    )
