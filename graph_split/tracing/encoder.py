"""The image encoder's graph, from one run of its own `forward`."""

import onnx
import torch

from context_bins.decoder.shell import standing_in
from context_bins.decoder.skeleton import refusing
from context_bins.model.checkpoint import Checkpoint
from context_bins.vision.layout import Layout
from context_bins.vision.tower import Tower
from graph_split.blocks import Norm
from graph_split.tracing.modules import Modules, naming_modules
from graph_split.tracing.operators import Recording
from graph_split.tracing.tape import Tape
from graph_split.writer import WeightsFile


def encoder_graph(checkpoint: Checkpoint, layout: Layout, norm: Norm, file: WeightsFile, name: str) -> onnx.ModelProto:
    with refusing(layout.config, "for export with images", "Export its language model alone, with --no-images."):
        tower, tape = Tower(checkpoint, layout), Tape([file])
        modules, named = Modules(tape, tower.weights, torch.empty(0), norm), list(tower.named_modules())
        forwards = {path: stand_in for path, module in named if (stand_in := modules.stand_in(path, module))}
        pixels = tape.made(tape.graph.input("pixel_values", layout.pixels_shape), *layout.pixels_shape)
        with standing_in(tower, forwards), naming_modules(tape, named), torch.no_grad(), Recording(tape):
            results = tower(pixels)
        names = ["image_features", *(f"deepstack_visual_embeds_{layer}" for layer in range(layout.deepstack_layers))]
        for result, output in zip(results, names, strict=True):
            tape.graph.output(tape.name_of(tape.named(result, output)), result.shape)
    return tape.graph.model(name)
