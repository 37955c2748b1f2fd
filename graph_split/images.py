"""What a bundle that takes images has beside its shards: the encoder, and the table that the host looks text up in."""

import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
from PIL import Image, ImageDraw

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.manifest import GraphEntry
from context_bins.bundles.shaping import USUAL_TABLE
from context_bins.contract.tensors import Array, TensorSpec
from context_bins.findings import QnnRunnerError
from context_bins.graph_files.onnx_files import constants, value_info
from context_bins.graph_files.topology import rename
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.settings import Settings
from context_bins.system.progress import log
from context_bins.vision.layout import Layout, Size, read_layout, takes_images
from context_bins.vision.pictures import PROCESSOR_FILES, read_picture
from graph_split.blocks import Norm
from graph_split.quantizing.choices import QuantizeOptions
from graph_split.quantizing.encodings import covering
from graph_split.writer import WeightsFile
from qnn_runner.backends.ort import OrtBackend
from qnn_runner.images import encode, with_images

_ENCODER = "vision_encoder"
_LEAST_TEXT = 8  # tokens beside an image


@dataclass(frozen=True)
class ImageExport:
    layout: Layout
    pictures: Sequence[Image.Image]  # the user's, to calibrate on

    def narrowed(self, options: QuantizeOptions) -> QuantizeOptions:
        """The encoder's rows go into the stream as they are, so that is not rotated."""
        if "rotated" in options.recipe:
            raise QnnRunnerError("A model with images is not rotated. Use another --recipe, or --no-images.")
        bits = None if options.precision == "float" else options.embedding_bits or 16
        return replace(options, may_rotate=False, embedding_bits=bits)

    def write_encoder(self, checkpoint: Checkpoint, norm: Norm, folder: Path, other: Path) -> GraphEntry:
        """In float, into both folders. HTP runs it in fp16."""
        from graph_split.tracing.encoder import encoder_graph  # PyTorch takes seconds to import

        log.info("Writing the image encoder, for pictures of %dx%d.", *self.layout.size)
        graph, weights = folder / f"{_ENCODER}.onnx", folder / f"{_ENCODER}.data"
        onnx.save(encoder_graph(checkpoint, self.layout, norm, WeightsFile(weights), _ENCODER), graph)
        for path in (graph, weights) if other != folder else ():
            shutil.copyfile(path, other / path.name)
        return GraphEntry(shard=0, file=graph.name)

    def write_table(self, rows: Array, bits: int | None, folder: Path) -> Settings:
        """In float32, or as codes of so many bits. It gives what bundle.json must then say."""
        spec = covering(rows.min(), rows.max(), bits) if bits else TensorSpec("", (), "float32")
        spec.encode(rows).tofile(folder / USUAL_TABLE.file)
        table = replace(USUAL_TABLE, dtype="uint8" if bits == 8 else "uint16", encoding=spec.encoding)
        return Settings(tables=(table if bits else USUAL_TABLE,), image_size=self.layout.size)

    def for_calibration(self, plain: Bundle) -> Bundle:
        with OrtBackend() as backend:
            calls = encode(plain, backend, [*self.pictures, *_drawn_pictures()])
        return with_images(plain, [call.outputs for call in calls])


def plan_images(
    checkpoint: Checkpoint, is_wanted: bool, size: Size | None, calibration: Sequence[str | Path], context: int
) -> ImageExport | None:
    """None for a bundle of text alone."""
    config = checkpoint.folder / "config.json"
    has_a_processor = any((checkpoint.folder / name).exists() for name in PROCESSOR_FILES)
    if not (is_wanted and takes_images(config) and has_a_processor):
        if size or calibration:
            raise QnnRunnerError(
                "--image-size and --calibration-image go with a model whose images are supported, and that has a "
                "preprocessor_config.json. Leave them out."
            )
        return None
    layout = read_layout(config, size)
    if (rows := math.prod(layout.grid)) + _LEAST_TEXT > context:
        raise QnnRunnerError(
            f"A picture makes {rows} tokens, which leave no room in a context of {context}. Raise --context, lower "
            "--image-size, or give --no-images."
        )
    return ImageExport(layout, [read_picture(Path(file)) for file in calibration])


def take_embeddings(model: onnx.ModelProto) -> None:
    """The first shard takes rows in place of ids."""
    graph = model.graph
    [lookup] = (node for node in graph.node if "input_ids" in node.input)
    [ids] = (value for value in graph.input if value.name == "input_ids")
    shape = (1, ids.type.tensor_type.shape.dim[1].dim_value, constants(graph)[lookup.input[0]].dims[1])
    ids.CopyFrom(value_info(TensorSpec("inputs_embeds", shape, "float32")))
    table = constants(graph)[lookup.input[0]]
    rename(graph.node, {lookup.output[0]: "inputs_embeds"})
    graph.node.remove(lookup)
    graph.initializer.remove(table)


def _drawn_pictures() -> Iterator[Image.Image]:
    """For calibration: soft colours, shapes on them, grain, and writing on white."""
    random = np.random.default_rng(0)

    def noise(side: int) -> Image.Image:
        return Image.fromarray(random.integers(256, size=(side, side, 3), dtype=np.uint8))

    shapes, page = noise(3).resize((512, 512), Image.Resampling.BICUBIC), Image.new("RGB", (512, 512), "white")
    yield noise(6).resize((512, 512), Image.Resampling.BICUBIC)
    for left, top, side, *colour in random.integers(256, size=(12, 6)).tolist():
        draw = ImageDraw.Draw(shapes).ellipse if side % 2 else ImageDraw.Draw(shapes).rectangle
        draw((2 * left, 2 * top, 2 * left + side, 2 * top + side), tuple(colour))
    yield shapes
    yield noise(128)
    ImageDraw.Draw(page).text((20, 20), "Some lines of writing, 1234567890\n" * 12, "black", font_size=28)
    yield page
