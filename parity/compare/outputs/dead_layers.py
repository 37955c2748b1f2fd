"""Whether a check that passed would have caught a layer that adds nothing."""

from collections.abc import Collection

from context_bins.system.progress import log, track
from parity import policy
from parity.compare.outputs.chain import ChainCheck
from parity.compare.outputs.errors import Tolerances
from parity.compare.outputs.local import LocalCheck
from parity.measure import relative_error
from parity.reference.batch import Taps
from parity.reference.forward import with_changed_layers
from parity.reference.model import Patch, Reference
from parity.reference.patches import skipping


def layers_reached(check: LocalCheck | ChainCheck) -> range:
    """Those that lead to an output which was compared."""
    last = max((tap.layer for tap, error in check.errors.items() if error.known.any()), default=0)
    return range(check.first_layer, last)


def hidden_layers(check: LocalCheck | ChainCheck) -> set[int]:
    """Of the layers that it reaches, those that could add nothing to the hidden state, and pass."""
    layers = layers_reached(check)
    known = (check.tolerances[tap][error.known] for tap, error in check.errors.items())
    if max(tolerance.max(initial=0) for tolerance in known) <= policy.SHARP:
        return set()
    if isinstance(check, ChainCheck):
        return _hidden_in_the_chain(check, layers)
    log.debug("Trying whether a dead layer would show in shard %d", check.view.graph.shard)
    hidden = _hidden_in_the_shard(check, layers, check.tolerances)
    return hidden and _hidden_in_the_shard(check, hidden, check.sharpest_tolerances())


def _hidden_in_the_shard(check: LocalCheck, layers: Collection[int], tolerances: Tolerances) -> set[int]:
    alive = check.in_pytorch
    dead = {layer: [_without(check.reference, layer)] if layer in layers else [] for layer in check.view.graph.layers}
    hidden = set()
    for layer, trials in zip(dead, with_changed_layers(check.reference, alive.batches, alive.base, dead), strict=True):
        for later_outputs in trials:
            if not any(_shows(check, taps, alive.expected, tolerances) for taps in later_outputs):
                hidden.add(layer)
    return hidden


def _hidden_in_the_chain(check: ChainCheck, layers: range) -> set[int]:
    if not check.reference.fits_in_memory:  # each trial would read the whole model from disk, so none is vouched for
        return set(layers)
    alive, hidden = check.trial([]), set()
    for layer in track(layers, "Trying whether a dead layer would show"):
        if not _shows(check, check.trial([_without(check.reference, layer)]), alive, check.tolerances):
            hidden.add(layer)
    return hidden


def _without(reference: Reference, layer: int) -> Patch:
    return skipping(lambda path, _: path == reference.layers[layer])


def _shows(check: LocalCheck | ChainCheck, dead: Taps, alive: Taps, tolerances: Tolerances) -> bool:
    beyond = {tap: relative_error(rows, alive[tap]) > tolerances[tap] for tap, rows in dead.items()}
    return any(beyond[tap][check.errors[tap].known].any() for tap in beyond)
