"""A float bundle to a quantized one: the recipe's steps, then ranges, rounding and a measurement."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.reader import open_bundle
from context_bins.graph_files.onnx_files import load_model
from context_bins.system.progress import log
from graph_split.blocks import Norm
from graph_split.quantizing.calibration import Ranges, calibrate
from graph_split.quantizing.choices import Choices, QuantizeOptions, Shapes
from graph_split.quantizing.matrices import TunedMatrices, matrices_of
from graph_split.quantizing.measuring import HeldOut, Quantization
from graph_split.quantizing.qdq import write_quantized
from graph_split.quantizing.texts import calibration_windows

# For a width and a form of the norms: each shard's graph with one slot of cache, on the bundle's own weights files.
MakeGraphs = Callable[[int, Norm], list[onnx.ModelProto]]


def quantize(plain: Bundle, options: QuantizeOptions, make_graphs: MakeGraphs, norm: Norm, out: Path) -> Quantization:
    """`out` has the bundle's manifest already. A recipe changes the weights of `plain`."""
    graphs = [load_model(graph.source).graph for graph in plain.pipelines[0].graphs if graph.source]
    shapes = {name: tuple(matrix.dims) for graph in graphs for name, matrix in matrices_of(graph).items()}
    choices, windows = options.as_asked(shapes), calibration_windows(plain, options.calibration)
    held_out = HeldOut.of(plain)
    if not options.steps:
        return _Writer(plain, shapes, calibrate(plain, windows), held_out, (), out)(choices)

    from graph_split.recipe.steps import RecipeRun  # PyTorch takes seconds to import

    recipe = RecipeRun(plain, options, make_graphs, norm)
    log.info("Part 1 of 3: rewriting the weights, so that they round better.")
    steps = recipe.rewrite_weights()
    log.info("Part 2 of 3: finding the activations' ranges.")
    ranges = calibrate(plain, windows)
    log.info("Part 3 of 3: rounding and measuring, which takes the longest.")
    return recipe.round_and_write(choices, ranges, _Writer(plain, shapes, ranges, held_out, steps, out))


@dataclass(frozen=True, eq=False)
class _Writer:
    plain: Bundle
    shapes: Shapes
    ranges: Ranges
    held_out: HeldOut
    steps: Sequence[str]
    out: Path

    def __call__(self, choices: Choices) -> Quantization:
        write_quantized(self.plain, self.ranges, choices, TunedMatrices(self.plain.folder), self.out)
        *layers, _ = self.shapes
        sizes = [(choices.grids[name], math.prod(self.shapes[name])) for name in layers]
        total = sum(size for _, size in sizes)
        return Quantization(
            *self.held_out.score(open_bundle(self.out)),
            steps=tuple(self.steps),
            in_4_bits=sum(size for grid, size in sizes if grid.bits == 4) / total,
            in_16_bits=sum(size for grid, size in sizes if grid.bits == 16) / total,
            in_blocks=sum(size for grid, size in sizes if grid.block) / total,
            embedding_bits=choices.embedding_bits,
            cache_bits=choices.cache_bits,
            in_fp16=tuple(sorted(choices.in_fp16)),
            size=sum(path.stat().st_size for path in self.out.glob("weights_*.data")),
        )
