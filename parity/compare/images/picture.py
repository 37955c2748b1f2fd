"""Was the encoder fed this picture? Hosts resize in many ways, so the floor is how far those are from each other."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageOps

from context_bins.contract.tensors import Array, TensorSpec
from context_bins.vision.pictures import Processor
from parity import policy


@dataclass(frozen=True, eq=False)
class RightPicture:
    """One way to bring the picture to the encoder's size."""

    picture: Image.Image  # with the encoder's proportions, or to be stretched
    processor: Processor
    spec: TensorSpec
    how: str

    @cached_property
    def values(self) -> Array:
        """[3, height, width], from 0 to 1"""
        return np.asarray(self.processor.seen(self.processor.pixels(self.picture))[0])

    @cached_property
    def tolerances(self) -> Array:
        """For each of the `PICTURE_SCALES`."""
        size = self.processor.layout.size
        others = [self.picture.resize(size, kind) for kind in Image.Resampling]
        others.append(
            self.picture.transform(size, Image.Transform.EXTENT, (0, 0, *self.picture.size), Image.Resampling.BILINEAR)
        )
        spread = np.max([self.errors(np.asarray(each).transpose(2, 0, 1)[None] / 255) for each in others], axis=0)
        step = (self.spec.encoding.scale if self.spec.encoding else 0) * self.processor.deviation.max()
        return np.asarray(policy.FACTOR * np.maximum(spread, max(step, policy.PICTURE_FLOOR)))

    def errors(self, seen: Array) -> Array:
        """Of [frames, 3, height, width], for each scale: the root mean square, in the worst frame and colour."""
        difference = np.nan_to_num(seen - self.values, nan=policy.NAN_ERROR).clip(-1e6, 1e6)
        return np.array(
            [np.sqrt((_pooled(difference, side) ** 2).mean(axis=(2, 3))).max() for side in policy.PICTURE_SCALES]
        )

    def is_(self, seen: Array) -> bool:
        return bool((self.errors(seen) <= self.tolerances).all())


def _pooled(values: Array, side: int) -> Array:
    side = min(side, *values.shape[2:])
    down, across = values.shape[2] // side, values.shape[3] // side
    blocks = values[..., : down * side, : across * side].reshape(*values.shape[:2], down, side, across, side)
    return np.asarray(blocks.mean(axis=(3, 5)))


def right_pictures(picture: Image.Image, processor: Processor, spec: TensorSpec) -> Iterator[RightPicture]:
    """A host may stretch it, crop it or pad it."""
    yield RightPicture(picture, processor, spec, "stretched")
    size = np.array(processor.layout.size)
    factors = np.array(picture.size) / size
    within, around = (
        tuple(np.rint(size * each).clip(1, policy.LONGEST_PICTURE).astype(int).tolist()) for each in sorted(factors)
    )
    if within != around:
        yield RightPicture(ImageOps.fit(picture, within), processor, spec, "cropped")
        for colour in ("black", "white", "gray"):
            yield RightPicture(ImageOps.pad(picture, around, color=colour), processor, spec, f"padded with {colour}")
