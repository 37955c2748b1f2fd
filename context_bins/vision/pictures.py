"""From a picture's file to the encoder's input, through the model's own processor."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.files import read_json, require_file
from context_bins.vision.layout import Layout

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_AS_IT_IS = {"do_resize": False, "do_image_splitting": False, "crop_to_patches": False, "do_pad": False}


def read_picture(path: Path) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent, as transformers has it."""
    try:
        with Image.open(require_file(path)) as stored:
            upright = ImageOps.exif_transpose(stored).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise QnnRunnerError(f"{path} cannot be read as a picture ({error}). Save it as PNG or JPEG.") from error
    return Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")


class Processor:
    """A static encoder takes one size, so the picture is stretched to that, and never cut into tiles."""

    def __init__(self, layout: Layout, files: list[Path]) -> None:
        """`files` are those of `PROCESSOR_FILES` that there are."""
        import transformers

        stated = (read_json(path, dict[str, Any]) for path in files)
        keys = next((keys for each in stated if "image_mean" in (keys := each.get("image_processor", each))), None)
        if keys is None:
            raise QnnRunnerError(
                "Nothing says how this model prepares a picture. Give a checkpoint that has preprocessor_config.json."
            )
        self.layout = layout
        self._processor = getattr(transformers, layout.family.processor).from_dict(keys | _AS_IT_IS)
        self.mean, self.deviation = (
            np.broadcast_to(each, 3).astype(np.float32)[:, None, None]
            for each in (self._processor.image_mean, self._processor.image_std)
        )

    def pixels(self, picture: Image.Image) -> Array:
        resized = picture.resize(self.layout.size, Image.Resampling(int(self._processor.resample)))
        values = self._processor(images=[resized], return_tensors="np")["pixel_values"]
        return np.asarray(values, np.float32).reshape(self.layout.pixels_shape)

    def seen(self, pixels: Array, order: str | None = None) -> Array:
        """The picture that the model takes these for: [frames, 3, height, width], from 0 to 1."""
        return np.asarray(self.layout.unpacked(pixels, order) * self.deviation + self.mean)
