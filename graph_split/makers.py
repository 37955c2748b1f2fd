"""Who makes a model's graphs: the builder, for a type with an entry in `families`, or else the tracer."""

import re
from collections.abc import Sequence
from typing import Protocol

import onnx

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.settings import Settings
from context_bins.system.progress import track
from graph_split.architecture import Architecture, read_architecture
from graph_split.builder import Adapt, ShardBuilder, ShardPlan
from graph_split.writer import WeightsFile

# Buffers that old checkpoints store although no model reads them.
_LEFTOVERS = re.compile(r".*\.(inv_freq|attention\.bias|masked_bias)")


class Maker(Protocol):
    layers: int

    def settings(self, stated: Settings) -> Settings: ...

    def load(self, checkpoint: Checkpoint) -> None:
        """Until now it has had the config alone."""

    def embedding_table(self) -> Array: ...

    def graphs(
        self, plans: Sequence[ShardPlan], files: Sequence[WeightsFile], names: Sequence[str]
    ) -> list[onnx.ModelProto]:
        """Of each shard in order, for one width and context."""


def maker_for(checkpoint: Checkpoint, context: int, precision: str) -> Maker:
    architecture = read_architecture(checkpoint)
    if architecture and _can_count_windows(architecture, context, precision):
        return _Built(architecture, context)
    from graph_split.tracing.traced import TracedModel  # PyTorch takes seconds to import

    traced = TracedModel(checkpoint, context)
    if traced.carries and precision != "float":
        raise QnnRunnerError(
            f"The layers of {checkpoint.ref.name} share caches or take an embedding each, and such a model is exported "
            "in float only. Leave --precision out."
        )
    return traced


def _can_count_windows(model: Architecture, context: int, precision: str) -> bool:
    """The builder has one mask. Layers with a window of their own count its columns, which fp16 does only so far."""
    windows = [window for window in model.own_windows if window and window < context]
    return not windows or (precision == "float" and max(windows) < 2048 and context <= 8192)


class _Built:
    def __init__(self, model: Architecture, context: int) -> None:
        self._model, self._context, self.layers = model, context, model.layers
        self._adapt: Adapt = lambda _: None

    def settings(self, stated: Settings) -> Settings:
        if stated.rope:
            stated.rope.frequencies(self._model.rotary_size // 2, self._context)  # refuses an unknown scaling
        return stated

    def load(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        if checkpoint.adapter:
            from context_bins.decoder.skeleton import config_of, empty_model
            from context_bins.decoder.weights import Weights

            self._adapt = Weights(checkpoint, empty_model(config_of(checkpoint))).adapted

    def embedding_table(self) -> Array:
        return self._checkpoint.tensor(f"{self._model.family.trunk}.{self._model.family.embedding}.weight")

    def graphs(
        self, plans: Sequence[ShardPlan], files: Sequence[WeightsFile], names: Sequence[str]
    ) -> list[onnx.ModelProto]:
        checkpoint, graphs, used = self._checkpoint, [], set()
        for plan, file, name in zip(track(plans, "Writing shards"), files, names, strict=True):
            builder = ShardBuilder(checkpoint, self._model, plan, file, self._adapt)
            graphs.append(builder.build(name))
            used |= builder.used
        for name in checkpoint.names:
            if name not in used and not _LEFTOVERS.fullmatch(name):
                raise QnnRunnerError(
                    f"{checkpoint.ref.name} holds {name}, which this architecture does not use, so the export would "
                    "not be that model. Check model_type and num_hidden_layers in config.json."
                )
        return graphs
