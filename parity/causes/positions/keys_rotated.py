"""Cached keys that a context shift turns by the wrong angle."""

from collections.abc import Iterator

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.rope import Rope
from parity.causes.explanation import Explanation
from parity.causes.fitting import fit_positive, tidiest
from parity.causes.positions.rope_theta import THETAS
from parity.causes.proof import Proof
from parity.causes.registry import explains
from parity.causes.symptoms.cache import WrongCache
from parity.history.fed import KINDS, fed_past
from parity.reference.rotary import Rotary, as_pairs, rotated

_FIX = "After dropping n tokens, turn each later key by -n with the model's own RoPE, and lower the positions by n."
_KEYS, _VALUES = KINDS.index("key"), KINDS.index("value")
_BASES = 100  # to start fitting from: the angles wrap, so the residual has many dips


class _RotatedKeys:
    """The wrong rows of the first wrong call, if they are all keys: [layers, H, rows, D]."""

    def __init__(self, symptom: WrongCache) -> None:
        self.symptom = symptom
        inputs, slots = symptom.attention(symptom.first), np.asarray(symptom.first.slots)
        wrong = inputs.wrong_rows(slots)
        rows = wrong.any(axis=(0, 1, 2))
        made_room = bool(inputs.view.conversation.link(inputs.step).dropped)

        def wrong_keys(cache: Array) -> Array:
            return cache[:, _KEYS][:, :, rows]

        self.only_keys_are_wrong = bool(made_room and inputs.known.all() and not wrong[:, _VALUES].any())
        self.rotary = inputs.view.rotary
        self.fed = wrong_keys(fed_past(inputs.call, slots))
        self.made = wrong_keys(inputs.made)
        self.due = inputs.shift_counts[rows]  # by how many positions each should have been turned
        self._allowed = wrong_keys(inputs.tolerance.slack + inputs.rotation_slack)
        self._limits = inputs.tolerance.low[:, _KEYS], inputs.tolerance.high[:, _KEYS]

    @property
    def come_of_a_shift(self) -> bool:
        return self.only_keys_are_wrong and bool(self.due.all())

    def residual(self, rotation: Array) -> Array:
        return np.asarray(self.fed - rotated(self.made, rotation).clip(*self._limits))

    def prove(self, keys: Array) -> Proof | None:
        fits = np.abs(self.fed - keys.clip(*self._limits)) <= self._allowed
        evidence = f"Turning the {len(self.due)} keys that way gives them, in every layer and head."
        return self.symptom.prove(evidence, fits)


@explains(WrongCache, "position-offset", "host")
def by_another_distance(symptom: WrongCache) -> Iterator[Explanation]:
    keys = _RotatedKeys(symptom)
    if not keys.only_keys_are_wrong:
        return
    context = symptom.call.graph.context
    errors = np.arange(-2 * context, 2 * context + 1)
    pairs = len(keys.rotary.frequencies)
    right = rotated(keys.made, keys.rotary.rotation(keys.due))
    agreement = (as_pairs(keys.fed, pairs) * as_pairs(right, pairs).conj()).sum(axis=(0, 1, 2))
    error = int(errors[(keys.rotary.rotation(-errors) @ agreement).real.argmax()])
    if proof := keys.prove(rotated(right, keys.rotary.rotation(np.array([error])))):
        due = int(keys.due[-1])
        message = f"The cached keys were turned by {due + error:+} positions, and the new positions need {due:+}."
        yield Explanation(message, _FIX, proof, {"offset": error})


@explains(WrongCache, "rope-theta", "host")
def with_another_base(symptom: WrongCache) -> Iterator[Explanation]:
    keys = _RotatedKeys(symptom)
    if not keys.come_of_a_shift:
        return

    def rotation(theta: float) -> Array:
        return Rotary(Rope(theta).frequencies(len(keys.rotary.frequencies), 0)).rotation(keys.due)

    def residual(theta: float) -> Array:
        return keys.residual(rotation(theta))

    theta = tidiest(fit_positive(residual, np.geomspace(THETAS[0], THETAS[-1], _BASES)), residual)
    if proof := keys.prove(rotated(keys.made, rotation(theta))):
        message = f"The context shift turns the cached keys with RoPE theta {theta:.7g} and no scaling."
        yield Explanation(message, _FIX, proof, {"theta": theta})


@explains(WrongCache, "rope-pairing", "host")
def in_adjacent_pairs(symptom: WrongCache) -> Iterator[Explanation]:
    keys = _RotatedKeys(symptom)
    if not keys.come_of_a_shift:
        return
    size, channels = 2 * len(keys.rotary.frequencies), keys.made.shape[-1]
    halves = np.concatenate((np.arange(0, size, 2), np.arange(1, size, 2), np.arange(size, channels)))
    if proof := keys.prove(rotated(keys.made[..., halves], keys.rotary.rotation(keys.due))[..., np.argsort(halves)]):
        message = "The context shift turns adjacent channels together, and the model pairs channel i with i + half."
        yield Explanation(message, _FIX, proof)
