"""One shard's static graph, built straight from the checkpoint's tensors.

Shapes: AR tokens per call, CL context, E hidden size, H cache heads, G query heads per cache head, D head size.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from context_bins.contract.tensors import Array
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from graph_split.architecture import Architecture
from graph_split.blocks import Cached, Norm, attend, rms_norm
from graph_split.writer import GraphWriter, WeightsFile, transposed

Adapt = Callable[[str], Array | None]  # a parameter's name -> its values, if an adapter changes them


@dataclass(frozen=True)
class ShardPlan:
    layers: range
    width: int
    context: int
    norm: Norm
    fused_rope: bool  # one RotaryEmbedding node in place of eight plain ones
    deepstack_layers: int = 0  # the first so many have an input that is added to their result


class ShardBuilder:
    def __init__(
        self, checkpoint: Checkpoint, model: Architecture, plan: ShardPlan, weights: WeightsFile, adapt: Adapt
    ) -> None:
        self._checkpoint, self._model, self._plan, self._weights = checkpoint, model, plan, weights
        self._family, self._adapt = model.family, adapt
        self._graph = GraphWriter()
        self.used: set[str] = set()

    def build(self, name: str) -> onnx.ModelProto:
        graph, model, plan = self._graph, self._model, self._plan
        hidden = self._embed() if plan.layers.start == 0 else self._cut(plan.layers.start - 1, graph.input)
        graph.input("attention_mask", (1, 1, plan.width, plan.context))
        for table in ("position_ids_cos", "position_ids_sin"):
            graph.input(table, (1, 1, plan.width, model.rotary_size // 2))
        is_last = plan.layers.stop == model.layers
        exit = (
            graph.output("logits", (1, plan.width, model.vocabulary))
            if is_last
            else self._cut(plan.layers[-1], graph.output)
        )
        for layer in plan.layers:
            hidden = self._layer(layer, hidden, exit if layer == plan.layers[-1] and not is_last else None)
        if is_last:
            self._head(hidden, exit)
        return graph.model(name)

    def _cut(self, layer: int, declare: Callable[[str, Sequence[int]], str]) -> str:
        return declare(f"layers_{layer}_add_out_0", (1, self._plan.width, self._model.hidden))

    def _embed(self) -> str:
        module = f"{self._family.trunk}.{self._family.embedding}"
        table = self._weight(f"{module}.weight", (self._model.vocabulary, self._model.hidden))
        ids = self._graph.input("input_ids", (1, self._plan.width), "int32")
        return self._graph.node(module, "Gather", table, ids, out=module)

    def _head(self, hidden: str, out: str) -> None:
        family, model = self._family, self._model
        normed = self._norm(f"{family.trunk}.{family.final_norm}", hidden, model.hidden)
        # As in transformers, a head that is stored counts even where the config says that it is tied.
        unstored = f"{family.trunk}.{family.embedding}" if model.tied else family.head[0]
        stored_as = next((name for name in family.head if f"{name}.weight" in self._checkpoint), unstored)
        self._linear("lm_head", normed, model.hidden, model.vocabulary, stored_as, out)

    def _layer(self, layer: int, hidden: str, out: str | None) -> str:
        graph, family, module = self._graph, self._family, f"{self._family.trunk}.layers.{layer}"
        normed = self._norm(f"{module}.input_layernorm", hidden, self._model.hidden)
        attended = graph.node(module, "Add", hidden, self._attention(f"{module}.{family.attention}", layer, normed))
        if family.mlp_norm:
            source = hidden if self._model.parallel else attended
            normed = self._norm(f"{module}.{family.mlp_norm}", source, self._model.hidden)
        return graph.node(module, "Add", attended, self._mlp(f"{module}.mlp", normed), out=out or module)

    def _attention(self, module: str, layer: int, normed: str) -> str:
        graph, model, width = self._graph, self._model, self._plan.width
        query, key, value = self._qkv(module, normed)
        query, key = self._rotated_heads(module, query, model.heads), self._rotated_heads(module, key, model.kv_heads)
        key_out = graph.output(f"past_key_{layer}_out", (model.kv_heads, 1, model.head_size, width))
        value_out = graph.output(f"past_value_{layer}_out", (model.kv_heads, 1, width, model.head_size))
        graph.node(module, "Transpose", key, perm=(0, 1, 3, 2), out=key_out)
        mixed = self._attend(module, layer, query, key_out, self._heads(module, value, value_out))
        by_token = mixed if width == 1 else graph.node(module, "Transpose", mixed, perm=(2, 0, 1, 3))
        inner = model.heads * model.head_size
        merged = graph.reshape(module, by_token, 1, width, inner)
        return self._linear(f"{module}.{self._family.attention_out}", merged, inner, model.hidden)

    def _heads(self, module: str, rows: str, out: str | None = None) -> str:
        """[1, AR, heads * D] -> [H, G or 1, AR, D]"""
        graph, model, width = self._graph, self._model, self._plan.width
        if width == 1:
            return graph.reshape(module, rows, model.kv_heads, -1, 1, model.head_size, out=out)
        by_token = graph.reshape(module, rows, width, model.kv_heads, -1, model.head_size)
        return graph.node(module, "Transpose", by_token, perm=(1, 2, 0, 3), out=out)

    def _attend(self, module: str, layer: int, query: str, key: str, value: str) -> str:
        graph, model, width = self._graph, self._model, self._plan.width
        slots = self._plan.context - width
        past_key = graph.input(f"past_key_{layer}_in", (model.kv_heads, 1, model.head_size, slots))
        past_value = graph.input(f"past_value_{layer}_in", (model.kv_heads, 1, slots, model.head_size))
        cached = Cached(past_key, past_value, key, value, slots, width)
        return attend(graph, module, query, cached, self._mask(module, layer), model.head_size**-0.5)

    def _mask(self, module: str, layer: int) -> str:
        """A layer with a window of its own keeps only the last so many of the columns that the host opened."""
        graph, window = self._graph, self._model.own_windows[layer]
        if window is None or window >= self._plan.context:
            return "attention_mask"
        is_open = graph.node(module, "Relu", graph.node(module, "Add", "attention_mask", graph.scalar(1)))
        ones = self._weights.store(
            f"lower_triangle_{self._plan.context}", lambda: np.tri(self._plan.context, dtype=np.float32)
        )
        from_here_on = graph.node(module, "MatMul", is_open, graph.initializer(ones))  # HTP has no such CumSum
        too_old = graph.node(
            module,
            "Clip",
            graph.node(module, "Sub", from_here_on, graph.scalar(window)),
            graph.scalar(0),
            graph.scalar(1),
        )
        return graph.node(module, "Add", "attention_mask", graph.node(module, "Mul", too_old, graph.scalar(-6e4)))

    def _qkv(self, module: str, normed: str) -> list[str]:
        """Each [1, AR, heads * D]."""
        graph, model, width = self._graph, self._model, self._plan.width
        parts = self._projections(module, normed)
        for index, name in enumerate(self._family.qk_norm or ()):
            if f"{module}.{name}.weight" in self._checkpoint:
                # HTP gets some norms of four axes wrong.
                heads = graph.reshape(module, parts[index], 1, -1, model.head_size)
                parts[index] = graph.reshape(
                    module, self._norm(f"{module}.{name}", heads, model.head_size), 1, width, -1
                )
        return parts

    def _projections(self, module: str, normed: str) -> list[str]:
        graph, model, family, width = self._graph, self._model, self._family, self._plan.width
        sizes = [heads * model.head_size for heads in (model.heads, model.kv_heads, model.kv_heads)]
        if len(family.qkv) == 3:
            named = zip(family.qkv, sizes, strict=True)
            return [self._linear(f"{module}.{name}", normed, model.hidden, size) for name, size in named]
        fused = self._linear(f"{module}.{family.qkv[0]}", normed, model.hidden, sum(sizes))
        if not family.qkv_by_head:
            return graph.split(module, fused, *sizes)
        fused = graph.reshape(module, fused, 1, width, model.heads, 3 * model.head_size)
        return [
            graph.reshape(module, part, 1, width, -1) for part in graph.split(module, fused, *[model.head_size] * 3)
        ]

    def _rotated_heads(self, module: str, rows: str, heads: int) -> str:
        if not self._plan.fused_rope:
            return self._rotate(module, self._heads(module, rows))
        sizes = {"num_heads": heads, "rotary_embedding_dim": self._model.rotary_size}
        return self._heads(module, self._graph.node(module, "RotaryEmbedding", rows, *self._tables, out=None, **sizes))

    @cached_property
    def _tables(self) -> list[str]:
        """cos and sin as RotaryEmbedding takes them: [1, AR, pairs]."""
        names = ("position_ids_cos", "position_ids_sin")
        return [self._graph.reshape(name, name, 1, self._plan.width, -1) for name in names]

    def _rotate(self, module: str, heads: str) -> str:
        graph, half = self._graph, self._model.rotary_size // 2
        rest = self._model.head_size - 2 * half
        first, second, *unrotated = graph.split(module, heads, half, half, *([rest] if rest else []))

        def times(part: str, table: str) -> str:
            return graph.node(module, "Mul", part, f"position_ids_{table}")

        real = graph.node(module, "Sub", times(first, "cos"), times(second, "sin"))
        imaginary = graph.node(module, "Add", times(first, "sin"), times(second, "cos"))
        return graph.node(module, "Concat", real, imaginary, *unrotated, axis=-1)

    def _mlp(self, module: str, normed: str) -> str:
        family, hidden = self._family, self._model.hidden
        inner = self._checkpoint.shape(f"{module}.{family.mlp_out}.weight")[-1]
        if family.gated and len(family.mlp_in) == 1:
            fused = self._linear(f"{module}.{family.mlp_in[0]}", normed, hidden, 2 * inner)
            parts = self._graph.split(module, fused, inner, inner)
        else:
            parts = [self._linear(f"{module}.{name}", normed, hidden, inner) for name in family.mlp_in]
        active = self._activation(module, parts[0])
        if family.gated:
            active = self._graph.node(module, "Mul", active, parts[1])
        return self._linear(f"{module}.{family.mlp_out}", active, inner, hidden)

    def _activation(self, module: str, tensor: str) -> str:
        graph, name = self._graph, self._model.activation
        if name in ("silu", "swish"):
            return graph.node(module, "Mul", tensor, graph.node(module, "Sigmoid", tensor))
        if name == "relu":
            return graph.node(module, "Relu", tensor)
        return graph.node(module, "Gelu", tensor, approximate="none" if name == "gelu" else "tanh")

    def _norm(self, module: str, tensor: str, size: int) -> str:
        graph, epsilon = self._graph, self._model.epsilon
        weight = self._weight(f"{module}.weight", (size,))
        if self._family.norm == "layer":
            bias = self._weight(f"{module}.bias", (size,))
            return graph.node(module, "LayerNormalization", tensor, weight, bias, epsilon=epsilon, axis=-1, out=module)
        return rms_norm(graph, module, tensor, weight, epsilon, self._plan.norm, out=module)

    def _linear(self, module: str, tensor: str, inner: int, outer: int, stored_as: str = "", out: str = "") -> str:
        weight = self._weight(f"{stored_as or module}.weight", (outer, inner), transposed_as=f"{module}.weight")
        if f"{module}.bias" not in self._checkpoint:
            return self._graph.node(module, "MatMul", tensor, weight, out=out or module)
        product = self._graph.node(module, "MatMul", tensor, weight)
        return self._graph.node(module, "Add", product, self._weight(f"{module}.bias", (outer,)), out=out or module)

    def _weight(self, name: str, shape: tuple[int, ...], transposed_as: str | None = None) -> str:
        checkpoint = self._checkpoint
        if (stored := checkpoint.shape(name)) != shape:
            raise QnnRunnerError(
                f"{checkpoint.ref.name}: {name} is {list(stored)}, but config.json implies {list(shape)}. "
                "Use the config that came with the weights."
            )
        self.used.add(name)

        def load() -> Array:
            adapted = self._adapt(transposed_as or name)
            tensor = checkpoint.tensor(name) if adapted is None else adapted
            return transposed(tensor) if transposed_as else tensor.astype(np.float32, copy=False)

        return self._graph.initializer(self._weights.store(transposed_as or name, load))
