"""How a model takes a picture of one fixed size: the encoder's inputs, and the tokens and positions of its rows."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from context_bins.contract.images import pair_axes
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.model.config import read_config_keys, transformers_config
from context_bins.system.words import listed

Size = tuple[int, int]  # width and height, in pixels

_MOST_PIXELS = 2048 * 2048
_BLOCKED = -1000.0


@dataclass(frozen=True)
class Family:
    processor: str  # of transformers, for a checkpoint that names none
    frame: tuple[tuple[str, ...], tuple[str, ...]] | None = None  # that the processor puts round an image's rows
    usual_size: Size | None = None  # AI Hub's, for those that take patches and so any size
    sections: tuple[int, ...] = ()  # of the RoPE pairs, for time, rows and columns, where the config gives none
    interleaves: bool = False  # those three


_SMOLVLM_FRAME = ("<fake_token_around_image>", "<global-img>"), ("<fake_token_around_image>",)
FAMILIES = {
    "idefics3": Family("Idefics3ImageProcessorPil", _SMOLVLM_FRAME),
    "smolvlm": Family("SmolVLMImageProcessorPil", _SMOLVLM_FRAME),
    "internvl": Family("GotOcr2ImageProcessorPil", (("<img>",), ("</img>",))),
    "qwen2_5_vl": Family("Qwen2VLImageProcessorPil", None, (504, 336), (16, 24, 24)),
    "qwen3_vl": Family("Qwen2VLImageProcessorPil", None, (512, 512), (24, 20, 20), interleaves=True),
    "qwen3_5": Family("Qwen2VLImageProcessorPil", None, (512, 512), (11, 11, 10), interleaves=True),
}


@dataclass(frozen=True, eq=False)
class Layout:
    config: Any  # of the whole model
    size: Size

    def __post_init__(self) -> None:
        if not self.takes_patches and self.size != _own_size(self.config):
            raise QnnRunnerError(
                "This model takes pictures of {}x{} only. Leave --image-size out.".format(*_own_size(self.config))
            )
        if self.takes_patches and (
            min(self.size) < 1
            or math.prod(self.size) > _MOST_PIXELS
            or any(side % (self.patch * self.merge) for side in self.size)
        ):
            raise QnnRunnerError(
                "Pictures cannot be {}x{}. ".format(*self.size)
                + f"Give --image-size with sides that are multiples of {self.patch * self.merge}, up to 2048x2048."
            )

    @property
    def family(self) -> Family:
        return FAMILIES[self.config.model_type]

    @property
    def takes_patches(self) -> bool:
        """In a row each, those of a merged square one after another. Otherwise it takes [1, 3, height, width]."""
        return self.family.usual_size is not None

    @property
    def patch(self) -> int:
        return int(np.max(self.config.vision_config.patch_size))

    @property
    def merge(self) -> int:
        """So many patches down and across make one row."""
        if self.takes_patches:
            return int(self.config.vision_config.spatial_merge_size)
        return int(getattr(self.config, "scale_factor", None) or 1 / self.config.downsample_ratio)

    @property
    def patches(self) -> tuple[int, int]:
        """Down and across."""
        return self.size[1] // self.patch, self.size[0] // self.patch

    @property
    def grid(self) -> tuple[int, int]:
        return self.patches[0] // self.merge, self.patches[1] // self.merge

    @property
    def frames(self) -> int:
        """A patch holds the picture so many times, as if it were a video."""
        return int(getattr(self.config.vision_config, "temporal_patch_size", 1))

    @property
    def deepstack_layers(self) -> int:
        return len(getattr(self.config.vision_config, "deepstack_visual_indexes", ()))

    @property
    def pixels_shape(self) -> tuple[int, ...]:
        if self.takes_patches:
            return math.prod(self.patches), 3 * self.frames * self.patch**2
        return 1, 3, self.size[1], self.size[0]

    def unpacked(self, pixels: Array, order: str | None = None) -> Array:
        """[frames, 3, height, width]. `order` names the axes that `pixels` has, by default `self.order`.

        f is the frame and c the channel. Y and X count merged squares, y and x their patches, and v and u pixels.
        """
        (down, across), order = self.grid, order or self.order
        sizes = {"f": self.frames, "c": 3, "Y": down, "X": across, "y": self.merge, "x": self.merge}
        sizes |= {"v": self.size[1] // (down * self.merge), "u": self.size[0] // (across * self.merge)}
        split = pixels.reshape([sizes[axis] for axis in order])
        return np.asarray(np.einsum(f"{order}->fcYyvXxu", split).reshape(self.frames, 3, *self.size[::-1]))

    @property
    def order(self) -> str:
        return "YXyxcfvu" if self.takes_patches else "fcYyvXxu"

    def axes(self, pairs: int) -> Array | None:
        """For each RoPE pair of the language model, the axis that it turns with. None where there is only one."""
        if not self.takes_patches:
            return None
        sections = self.config.text_config.rope_parameters.get("mrope_section") or self.family.sections
        return pair_axes(np.array(sections), pairs, self.family.interleaves)

    def constant(self, role: str, spec: TensorSpec) -> Array:
        """An input of AI Hub's encoders that is the same for every picture: "cos", "sin", "window mask" or "mask"."""
        import torch
        from transformers import vision_utils

        vision, grid = self.config.vision_config, torch.tensor([[1, *self.patches]])
        places = vision_utils.get_vision_position_ids(grid, self.merge).numpy()  # [patches, 2]
        windows = np.zeros(len(places), int)
        if hasattr(vision, "window_size"):  # the encoder sorts the patches by window
            order, ends = vision_utils.get_vision_window_index(grid, self.merge, vision.window_size, self.patch)
            places = places.reshape(-1, self.merge**2, 2)[order.numpy()].reshape(-1, 2)
            windows = np.searchsorted(ends.numpy(), np.arange(len(places)), side="right")
        if role.endswith("mask"):
            is_open = (windows[:, None] == windows) | (role == "mask")
            return np.where(is_open, 0, _BLOCKED).astype(np.float32).reshape(spec.shape)
        pairs = spec.shape[-1] // 2
        angles = places[:, :, None] * vision.rope_parameters["rope_theta"] ** -(np.arange(pairs) / pairs)
        return np.asarray({"cos": np.cos, "sin": np.sin}[role](angles), np.float32).reshape(spec.shape)


def takes_images(config_file: Path) -> bool:
    return read_config_keys(config_file).get("model_type") in FAMILIES


def read_layout(config_file: Path, size: Size | None, pixels: TensorSpec | None = None) -> Layout:
    """With no `size`, that of the encoder's `pixels` where they tell it, or else the usual one."""
    if not takes_images(config_file):
        raise QnnRunnerError(
            f"{config_file} is of no model type whose images are supported: {listed(list(FAMILIES), 'or')}. Give the "
            "checkpoint in transformers' own format with --model."
        )
    config = transformers_config(read_config_keys(config_file))
    layout = Layout(config, size or FAMILIES[config.model_type].usual_size or _own_size(config))
    if pixels and not size and layout.takes_patches and pixels.shape != layout.pixels_shape:
        side = math.isqrt(pixels.shape[0]) // layout.merge * layout.merge * layout.patch
        layout = Layout(config, (side, side)) if side else layout
    if pixels and pixels.shape != layout.pixels_shape:
        raise QnnRunnerError(
            f"The encoder takes `{pixels.name}` as {list(pixels.shape)}, and this model makes "
            f"{list(layout.pixels_shape)} of a picture of {layout.size[0]}x{layout.size[1]}. Give the size that it was "
            "exported for with --image-size WIDTHxHEIGHT, and check --model."
        )
    return layout


def _own_size(config: Any) -> Size:
    height, width = np.broadcast_to(config.vision_config.image_size, 2).tolist()
    return width, height
