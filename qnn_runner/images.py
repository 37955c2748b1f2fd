"""Running the image encoder, and the bundle that then has its rows as further tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL.Image import Image

from context_bins.bundles.bundle import Bundle
from context_bins.contract.graphs import Encoder
from context_bins.contract.images import Images, Marks
from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import track
from context_bins.vision.layout import Layout, read_layout
from context_bins.vision.pictures import PROCESSOR_FILES, Processor, read_picture
from qnn_runner.backends.protocol import Backend, run_alone
from qnn_runner.tokenizer import load_tokenizer
from qnn_runner.trace import TracedCall


@dataclass(frozen=True)
class Look:
    bundle: Bundle  # with the images' rows
    calls: Sequence[TracedCall] = ()  # of the encoder
    pictures: Sequence[Image] = ()  # that those should have been fed, where that is known


def look_at(bundle: Bundle, backend: Backend, files: Sequence[str | Path]) -> Look:
    if not files:
        return Look(bundle)
    pictures = [read_picture(Path(file)) for file in files]
    calls = encode(bundle, backend, pictures)
    return Look(with_images(bundle, [call.outputs for call in calls]), calls, pictures)


def look_in(bundle: Bundle, calls: Sequence[TracedCall], files: Sequence[str | Path]) -> Look:
    """From the encoder's calls in a dump."""
    if files and len(files) != len(calls):
        raise QnnRunnerError(
            f"The dump has {len(calls)} call(s) of the image encoder, for {len(files)} --image. Give a file for each "
            "call, or none. Write a call as step_0000/shard_0/in/pixel_values.raw and .../out/<tensor>.raw."
        )
    if lacking := [spec.name for call in calls for spec in call.graph.outputs if spec.name not in call.outputs]:
        raise QnnRunnerError(f"The dump lacks the encoder's `{lacking[0]}`. Dump all its outputs.")
    pictures = [read_picture(Path(file)) for file in files]
    return Look(with_images(bundle, [call.outputs for call in calls]) if calls else bundle, calls, pictures)


def encoder_of(bundle: Bundle) -> Encoder:
    if bundle.encoder is None:
        raise QnnRunnerError(
            f"{bundle.folder} has no image encoder. Put vision_encoder.onnx or .bin beside the shards, or export a "
            "model that takes images."
        )
    return bundle.encoder


def processor_of(bundle: Bundle) -> Processor:
    encoder = encoder_of(bundle)

    def find(name: str) -> Path | None:
        places = (folder / name for folder in reversed(bundle.text_folders))  # the model's own come first
        return next((path for path in places if path.exists()), None)

    config = find("config.json")
    if config is None:
        raise QnnRunnerError(f"{bundle.folder} does not say how its model takes a picture. Pass --model MODEL.")
    layout = read_layout(config, bundle.settings.image_size, encoder.entry)
    return Processor(layout, [*filter(None, map(find, PROCESSOR_FILES))])


def encode(bundle: Bundle, backend: Backend, pictures: Sequence[Image]) -> list[TracedCall]:
    """A call for each picture."""
    encoder, processor, calls = encoder_of(bundle), processor_of(bundle), []
    for picture in track(pictures, "Encoding images"):
        inputs = constant_inputs(encoder, processor.layout)
        inputs[encoder.entry.name] = encoder.entry.encode(processor.pixels(picture))
        calls.append(TracedCall(0, encoder, inputs, run_alone(backend, encoder, inputs), range(encoder.width)))
    backend.unload()
    return calls


def constant_inputs(encoder: Encoder, layout: Layout) -> dict[str, Array]:
    return {spec.name: spec.encode(layout.constant(role, spec)) for role, spec in encoder.constants}


def with_images(bundle: Bundle, outputs: Sequence[Mapping[str, Array]]) -> Bundle:
    """`outputs` are the encoder's, native, for each image."""
    encoder, layout, first = encoder_of(bundle), processor_of(bundle).layout, bundle.pipelines[0].graphs[0]
    _check_fit(bundle, encoder, layout)
    takers = [first.entry, *(spec for graph in bundle.pipelines[0].graphs for spec in graph.deepstack.values())]
    rows, *deepstack = (
        np.concatenate([given.decode(each[given.name]).reshape(encoder.width, -1) for each in outputs]).clip(
            *taker.limits
        )
        for given, taker in zip(encoder.results, takers, strict=True)
    )
    pairs = next((graph.cos.shape[-1] for graph in bundle.graphs if graph.cos), 0)
    return bundle.seeing(Images(rows, deepstack, layout.grid, _marks(bundle, layout), layout.axes(pairs)))


def _check_fit(bundle: Bundle, encoder: Encoder, layout: Layout) -> None:
    graphs = bundle.pipelines[0].graphs
    if graphs[0].entry_lookup is None or (layout.takes_patches and not any(graph.cos for graph in graphs)):
        raise QnnRunnerError(
            f"The shards of {bundle.folder} cannot take an image. Export them with inputs_embeds, position_ids_cos and "
            "position_ids_sin."
        )
    sizes = {
        "rows": (encoder.width, layout.grid[0] * layout.grid[1]),
        "channels": (encoder.exit.shape[-1], graphs[0].entry.shape[-1]),
        "deepstack outputs": (
            len(encoder.carried_out),
            sum(layer in graph.layers for graph in graphs for layer in graph.deepstack),
        ),
    }
    for what, (given, wanted) in sizes.items():
        if given != wanted:
            raise QnnRunnerError(
                f"The image encoder gives {given} {what}, and the shards take {wanted}. Use the parts of one export."
            )


def _marks(bundle: Bundle, layout: Layout) -> Marks:
    config, tokenizer = layout.config, load_tokenizer(bundle)
    if layout.family.frame is None:
        return Marks(config.image_token_id, (config.vision_start_token_id,), (config.vision_end_token_id,), True)
    before, after = (tokenizer.ids_of(tokens) if tokenizer else () for tokens in layout.family.frame)
    return Marks(config.image_token_id, before, after, False)
