"""This room's entry: a recipe's steps in their order."""

from collections.abc import Callable
from dataclasses import replace

import onnx

from context_bins.bundles.bundle import Bundle
from context_bins.findings import QnnRunnerError
from context_bins.system.progress import log
from graph_split.blocks import Norm
from graph_split.quantizing.calibration import Ranges
from graph_split.quantizing.choices import Choices, Grid, QuantizeOptions
from graph_split.quantizing.matrices import TunedMatrices
from graph_split.quantizing.measuring import Quantization
from graph_split.quantizing.texts import recipe_windows
from graph_split.recipe.gptq import round_layers
from graph_split.recipe.model import FloatModel
from graph_split.recipe.planning import Planner
from graph_split.recipe.rotation import find_stream, rotate
from graph_split.recipe.sensitivity import Sensitivity, measure_sensitivity
from graph_split.recipe.smoothing import gate_links, norm_links, smooth

_LENGTH = 128  # tokens of each text
_WEIGHED = 8  # texts that errors are weighed on
_GPTQ_LEAVES = 0.3  # of the loss of rounding to nearest. It is a first guess, which each measurement corrects
_MARGIN = 0.95  # of the aim, since a prediction is not exact
_TRIES = 4

Write = Callable[[Choices], Quantization]  # writes the bundle, and measures it


class RecipeRun:
    def __init__(
        self,
        plain: Bundle,
        options: QuantizeOptions,
        make_graphs: Callable[[int, Norm], list[onnx.ModelProto]],
        norm: Norm,
    ) -> None:
        length = min(_LENGTH, plain.context - 1)
        self._options, self._texts = options, recipe_windows(plain, options.calibration, length)
        self._tuned = TunedMatrices(plain.folder)
        self._wiring = FloatModel(plain, make_graphs(length, "fused"))  # in which a norm is one node
        self._model = self._wiring if norm == "fused" else FloatModel(plain, make_graphs(length, norm))

    def rewrite_weights(self) -> list[str]:
        """Those steps that leave the logits as they are. It gives all steps that the model allows."""
        model, steps = self._wiring, self._options.steps
        stream = find_stream(model) if "rotated" in steps else None
        if stream:
            rotate(model, stream)
        elif "rotated" in steps and self._options.recipe != "auto":
            raise QnnRunnerError(
                f"--recipe {self._options.recipe} needs a residual stream that only matrices write and only RMS norms "
                "read, and this model's is not so. Use --recipe auto, or smoothed-gptq."
            )
        if "smoothed" in steps:
            smooth(model, [*gate_links(model), *([] if stream else norm_links(model))], self._sensitivity())
        return [step for step in steps if stream or step != "rotated"]

    def round_and_write(self, asked: Choices, ranges: Ranges, write: Write) -> Quantization:
        if self._options.recipe == "auto":
            return self._search(asked, ranges, write)
        self._tune(asked, asked)
        return write(asked)

    def _sensitivity(self) -> Sensitivity:
        stride = max(len(self._texts) // _WEIGHED, 1) | 1  # an odd one meets the chats too
        return measure_sensitivity(self._model, (self._texts[1:] + self._texts)[::stride][:_WEIGHED])

    def _tune(self, choices: Choices, in_use: Choices) -> None:
        """A matrix with more bits than the others stays near the checkpoint's, and so is rounded to nearest."""
        if "gptq" in self._options.steps:
            grids = {name: grid for name, grid in choices.grids.items() if grid.bits == self._options.bits}
            round_layers(self._model, self._texts, grids, in_use.grids, self._tuned)

    def _search(self, asked: Choices, ranges: Ranges, write: Write) -> Quantization:
        """Blocks are chosen before GPTQ. Which matrices get 8 bits can change after it, with each measurement."""
        planner = Planner(self._model, self._sensitivity(), self._options)
        choices, other_kl = planner.all_but_the_matrices(asked, ranges)
        costs = planner.matrix_costs(choices.grids)
        allowed = _MARGIN * planner.aim - other_kl
        grids = costs.refined(choices.grids, costs.grids, allowed / _GPTQ_LEAVES)
        coarsest = {name: grid if grid.bits == 4 else choices.grids[name] for name, grid in grids.items()}
        self._tune(replace(choices, grids=coarsest), replace(choices, grids=grids))

        tried: list[tuple[Choices, Quantization]] = []
        while len(tried) < _TRIES and all(grids != each.grids for each, _ in tried):
            made = write(choices := replace(choices, grids=grids))
            log.info("With %.0f%% of the weights in 4 bits, the KL is %.3g.", 100 * made.in_4_bits, made.kl)
            tried.append((choices, made))
            # The share of the predicted loss that GPTQ has really left.
            leaves = max(made.kl - other_kl, made.kl / 2, 1e-30) / (costs.total(grids) or 1)
            grids = costs.refined(coarsest, [Grid(8)], costs.total(grids) + (_MARGIN * planner.aim - made.kl) / leaves)
        # The smallest that meets the aim, or else the nearest to it.
        best, made = min(tried, key=lambda each: (max(each[1].kl, planner.aim), each[1].size))
        return made if best is choices else write(best)
