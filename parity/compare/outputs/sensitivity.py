"""What a check that passed would have caught: the smallest fault, and whether a dead layer is among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.system.progress import track
from parity import policy
from parity.compare.outputs.chain import ChainCheck
from parity.compare.outputs.errors import Errors
from parity.compare.outputs.local import LocalCheck
from parity.compare.outputs.quantized import BackendCheck, recipe_reach
from parity.measure import relative_error
from parity.reference.batch import Tap, Taps
from parity.reference.forward import with_changed_layers
from parity.reference.patches import skipping

Tolerances = Mapping[Tap, Array]  # the error that passes, [rows, heads]; infinite where nothing was compared


@dataclass(frozen=True)
class Sensitivity:
    smallest_fault: float
    layers: range  # that lead to an output which was compared
    try_dead_layers: Callable[[], set[int]]

    def faint_layers(self) -> set[int]:
        """Those that could add nothing to the hidden state, and pass."""
        return set() if self.smallest_fault <= policy.SHARP else self.try_dead_layers()


def local_sensitivity(check: LocalCheck) -> Sensitivity:
    tolerances = _tolerances(check.errors, recipe_reach(check), check.floor_margin)
    layers = range(check.view.graph.layers.start, _last_compared(check.errors))
    alive = check.graph_check if isinstance(check, BackendCheck) else check

    def try_dead_layers() -> set[int]:
        faint = set()
        dead = {layer: [skipping(lambda path, _: path in check.reference.layers)] for layer in check.view.graph.layers}
        for layer, [later_outputs] in zip(
            dead, with_changed_layers(check.reference, alive.batches, alive.base, dead), strict=True
        ):
            if layer in layers and not any(_shows(taps, alive.expected, tolerances) for taps in later_outputs):
                faint.add(layer)
        return faint

    return Sensitivity(_smallest_fault(tolerances), layers, try_dead_layers)


def chain_sensitivity(check: ChainCheck) -> Sensitivity:
    tolerances = _tolerances(check.errors, dict.fromkeys(check.errors, 0.0))
    layers, reference = range(_last_compared(check.errors)), check.reference

    def without(layer: int) -> Taps:
        return check.trial([skipping(lambda path, _: path == reference.layers[layer])])

    def try_dead_layers() -> set[int]:
        if not reference.fits_in_memory:  # each trial would read the whole model from disk, so none is vouched for
            return set(layers)
        alive = check.trial([])
        trials = track(layers, "Trying whether a dead layer would show")
        return {layer for layer in trials if not _shows(without(layer), alive, tolerances)}

    return Sensitivity(_smallest_fault(tolerances), layers, try_dead_layers)


def _tolerances(errors: Errors, excused: Mapping[Tap, float], margin: float = 1.0) -> Tolerances:
    tolerances = {}
    for tap, error in errors.items():
        tolerances[tap] = np.where(error.known, np.maximum(policy.FACTOR * margin * error.floor, excused[tap]), np.inf)
    return tolerances


def _smallest_fault(tolerances: Tolerances) -> float:
    return max(float(values[np.isfinite(values)].max(initial=0)) for values in tolerances.values())


def _last_compared(errors: Errors) -> int:
    return max((tap.layer for tap, error in errors.items() if error.known.any()), default=0)


def _shows(dead: Taps, alive: Taps, tolerances: Tolerances) -> bool:
    return any((relative_error(rows, alive[tap]) > tolerances[tap]).any() for tap, rows in dead.items())
