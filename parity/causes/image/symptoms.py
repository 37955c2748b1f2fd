"""Pixels that are not the picture's, and image rows that a shard was fed wrongly."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from PIL import Image

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.vision.pictures import Processor
from parity import policy
from parity.causes.proof import Proof, prove
from parity.causes.symptoms.inputs import WrongInput
from parity.compare.images.picture import RightPicture, right_pictures

# In the letters of `Layout.unpacked`, by whether the encoder takes patches.
CHANNEL_ORDERS = {
    False: {"fYyvXxuc": "the colours of each pixel lie together, and the encoder takes one plane after another"},
    True: {
        "YXyxfvuc": "the colours of each pixel lie together, and a patch takes one plane after another",
        "YXyxvufc": "the colours and frames of each pixel lie together, and a patch takes one plane after another",
        "YXyxfcvu": "a patch holds one frame after another, and it takes both frames of one colour together",
    },
}
PATCH_ORDERS = {
    False: {},
    True: {
        "YyXxcfvu": "they run along the picture's rows, and those of each merged square must come together",
        "XxYycfvu": "they run down the picture's columns",
        "XYyxcfvu": "the merged squares run down the picture's columns",
        "YXxycfvu": "they run down the columns of each merged square",
        "fcYyvXxu": "the picture was not cut into patches at all",
    },
}
TURNS = {
    Image.Transpose.ROTATE_90: "turned a quarter to the left",
    Image.Transpose.ROTATE_270: "turned a quarter to the right",
    Image.Transpose.ROTATE_180: "turned upside down",
    Image.Transpose.FLIP_TOP_BOTTOM: "flipped, with its last row first",
    Image.Transpose.FLIP_LEFT_RIGHT: "mirrored",
}


@dataclass(frozen=True, eq=False)
class Preparation:
    """The mistakes of a host that would make the pixels. None and False stand for what is right."""

    order: str | None
    is_bgr: bool
    turn: Image.Transpose | None
    line: tuple[Array, Array] | None = None  # each colour's mean and deviation, of values from 0 to 1

    @property
    def mistakes(self) -> int:
        return sum((self.order is not None, self.is_bgr, self.turn is not None, self.line is not None))


@dataclass(frozen=True, eq=False)
class WrongPixels:
    fed: Array  # real values
    spec: TensorSpec
    picture: Image.Image
    processor: Processor

    @cached_property
    def preparations(self) -> list[Preparation]:
        """Of those that give the pixels, the ones with the fewest mistakes. A fitted line counts for a little more."""
        found = list(self._all_that_fit())
        costs = [(each.mistakes, each.line is not None) for each in found]
        return [each for each, cost in zip(found, costs, strict=True) if cost == min(costs)]

    def prove(self, preparation: Preparation) -> Proof | None:
        others = " and the other mistakes listed" if preparation.mistakes > 1 else ""
        evidence = f"With that{others} undone, the pixels are the picture's in every colour and at every scale."
        return prove(evidence, mistake_fits=preparation in self.preparations, healthy_fits=False)

    def _all_that_fit(self) -> Iterator[Preparation]:
        layout = self.processor.layout
        orders = [None, *CHANNEL_ORDERS[layout.takes_patches], *PATCH_ORDERS[layout.takes_patches]]
        for turn in (None, *TURNS):
            ways = right_pictures(
                self.picture if turn is None else self.picture.transpose(turn), self.processor, self.spec
            )
            for right, order in product([*ways] if turn is None else [next(ways)], orders):
                values = np.nan_to_num(layout.unpacked(self.fed, order))
                if _may_be(right, values):
                    yield from self._with_colours(right, values, Preparation(order, False, turn))

    def _with_colours(self, right: RightPicture, values: Array, so_far: Preparation) -> Iterator[Preparation]:
        """Colours may be swapped before they are normalized, or after."""
        mean, deviation, swapped = self.processor.mean, self.processor.deviation, values[:, ::-1]
        for is_bgr, in_order, means, deviations in (
            (False, values, mean, deviation),
            (True, swapped, mean, deviation),
            (True, swapped, mean[::-1], deviation[::-1]),
        ):
            if right.is_(in_order * deviations + means):
                yield Preparation(so_far.order, is_bgr, so_far.turn)
            elif (line := _fitted_line(right, in_order)) and right.is_(in_order * line[1] + line[0]):
                yield Preparation(so_far.order, is_bgr, so_far.turn, (line[0].ravel(), line[1].ravel()))


def _may_be(right: RightPicture, values: Array) -> bool:
    """A quick look: some colour of the pixels goes with the same one of the picture, or with the opposite one."""
    own, theirs = values[0, :, ::3, ::3].reshape(3, -1), right.values[:, ::3, ::3].reshape(3, -1)
    with np.errstate(invalid="ignore", divide="ignore"):
        likeness = np.corrcoef(own, theirs)[:3, 3:]
    return not np.isfinite(likeness).any() or bool(np.nanmax(likeness) > policy.LEAST_LIKENESS)


def _fitted_line(right: RightPicture, values: Array) -> tuple[Array, Array] | None:
    """A line fits anything that hardly varies, so the picture must vary by many tolerances."""
    spread, own_spread = right.values.std(axis=(1, 2), keepdims=True), values[0].std(axis=(1, 2), keepdims=True)
    if spread.max() < policy.LINE_PICTURE_SPAN * right.tolerances[-1] or not own_spread.any():
        return None
    is_flat = (spread < right.tolerances[-1]) | (own_spread == 0)
    deviation = np.where(is_flat, spread.max() / own_spread.max(), spread / np.where(is_flat, 1, own_spread))
    if deviation.max() > policy.UNEVEN_DEVIATIONS * deviation.min():
        return None
    return right.values.mean(axis=(1, 2), keepdims=True) - deviation * values[0].mean(
        axis=(1, 2), keepdims=True
    ), deviation


class WrongImageRows(WrongInput):
    pass


class WrongDeepstack(WrongInput):
    pass
