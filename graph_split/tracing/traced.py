"""This room's entry: one run of the model's own `forward` writes every shard's graph of one shape."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from torch import Tensor, nn

from context_bins.contract.tensors import Array
from context_bins.decoder.layer_calls import TABLES, RopeTable, find_layer_calls, rope_tables
from context_bins.decoder.shell import Shell, named_arguments, standing_in
from context_bins.decoder.skeleton import Unsupported, build_skeleton, config_of, refusing
from context_bins.decoder.weights import Weights
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.model.rope import ROPE_TYPES, Rope
from context_bins.model.settings import Settings
from graph_split.builder import ShardPlan
from graph_split.tracing.attention import IMPLEMENTATION, Group, StaticAttention
from graph_split.tracing.modules import Modules, is_streamed, naming_modules
from graph_split.tracing.operators import Recording
from graph_split.tracing.recurrence import StaticRecurrence
from graph_split.tracing.tape import Tape
from graph_split.writer import GraphWriter, WeightsFile

_ADVICE = "Export it with another tool; `parity` may still take the result."
_SAME_FREQUENCY = 1e-6


class TracedModel:
    """`context` is the bundle's largest."""

    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        config = config_of(checkpoint)
        self._refusing, self._context = partial(refusing, config, "for export", _ADVICE), context
        with self._refusing():
            self._skeleton = build_skeleton(config)
            self._calls = find_layer_calls(Shell(self._skeleton, self._zeros_from), context)
            self._turnings = rope_tables(self._calls)
            self._refuse_experts()
        self.layers = len(self._calls)
        windows = {call.window for call in self._calls}
        self._window = max(filter(None, windows), default=None)
        is_one_table = self._turnings[0] == self._turnings[1]
        self._has_sliding_group = len(windows) > 1 and not (is_one_table and (self._window or 0) >= context)
        self._has_host_window = len(windows) == 1
        self.carries = any(call.kv_source is not None or call.token_arguments for call in self._calls)

    def settings(self, stated: Settings) -> Settings:
        """What the model does counts for more than what its config seems to say."""
        of_global, of_sliding = self._turnings
        window = self._window if self._has_host_window else None
        return replace(
            stated,
            rope=self._rope(stated.rope, of_global) if of_global.frequencies else None,
            window=window or (stated.window and self._context),
            sliding_rope=self._rope(stated.sliding_rope, of_sliding) if self._has_sliding_group else None,
            sliding_window=self._window if self._has_sliding_group else None,
        )

    def load(self, checkpoint: Checkpoint) -> None:
        """All but the matrices and tables."""
        model, skeleton = self._skeleton.model, self._skeleton
        self._weights = Weights(checkpoint, model)
        for stray in self._weights.unused(skeleton.trunk):
            raise QnnRunnerError(
                f"{checkpoint.ref.name} holds {stray}, which this architecture does not use, so the export would "
                "not be that model. Check model_type and num_hidden_layers in config.json."
            )
        state = {}
        for name, empty in model.state_dict().items():
            is_ours = name.startswith((f"{skeleton.trunk}.", f"{skeleton.head}."))
            if is_ours and not is_streamed(model.get_submodule(name.rpartition(".")[0])):
                state[name] = torch.from_numpy(self._weights.of_shape(name, tuple(empty.shape))).to(empty.dtype)
        model.load_state_dict(state, strict=False, assign=True)

    def embedding_table(self) -> Array:
        return self._weights[f"{self._skeleton.embedding}.weight"]

    def graphs(
        self, plans: Sequence[ShardPlan], files: Sequence[WeightsFile], names: Sequence[str]
    ) -> list[onnx.ModelProto]:
        """The plans are those of the shards in order, for one width and context."""
        with self._refusing():
            last_start = plans[0].context - plans[0].width
            first, last = ([*map(GraphWriter.model, self._trace(plans, files, at), names)] for at in (0, last_start))
            if first != last:
                raise Unsupported("its layers use the positions for more than RoPE within this context")
        return first

    def _trace(self, plans: Sequence[ShardPlan], files: Sequence[WeightsFile], start: int) -> list[GraphWriter]:
        skeleton, width, tape = self._skeleton, plans[0].width, Tape(files)
        ids, room = torch.ones(1, width, dtype=torch.long), plans[0].context - width
        groups = [
            Group("swa_", "swa_", min(call.window, room))
            if self._has_sliding_group and call.window
            else Group("past_", "", room)
            for call in self._calls
        ]
        attention, modules = StaticAttention(tape, groups), Modules(tape, self._weights, ids, plans[0].norm)
        recurrence = StaticRecurrence(tape, plans[0], {module: name for name, module in self._modules()})
        tables = cache(partial(self._tables, tape, width))

        def layer(index: int, *given: Any, **keywords: Any) -> Any:
            module, call = skeleton.model.get_submodule(skeleton.layers[index]), self._calls[index]
            arguments = named_arguments(module, given, keywords) | {call.cache_argument: attention}
            if call.rope and call.attends:
                arguments[TABLES] = call.tables(*tables(tape.shard, groups[index].input_prefix, call.rope))
            attention.layer = index
            with recurrence.within(module, index) if call.recurs else nullcontext():
                result = type(module).forward(module, **arguments)
            if index < plans[0].deepstack_layers:
                tape.module, shape = skeleton.layers[index], result.shape
                result = result + tape.made(tape.graph.input(f"deepstack_visual_embeds_{index}", shape), *shape)
            if index == plans[tape.shard].layers[-1] < self.layers - 1:
                tape.named(result[0] if isinstance(result, tuple) else result, f"layers_{index}_add_out_0")
                tape.shard += 1
            return result

        forwards: dict[str, Callable[..., Any]] = {name: partial(layer, at) for at, name in enumerate(skeleton.layers)}
        for name, module in self._modules():
            if stand_in := modules.stand_in(name, module):
                forwards[name] = stand_in
        with standing_in(skeleton.model, forwards), self._following(tape, attention, modules), torch.no_grad():
            with Recording(tape):
                positions = torch.arange(start, start + width)[None]
                logits = skeleton.model(input_ids=ids, position_ids=positions, use_cache=False).logits
            tape.graph.output(tape.name_of(tape.named(logits, "logits")), logits.shape)
        if attention.attended != [layer for layer, call in enumerate(self._calls) if call.attends]:
            raise Unsupported("its layers do not each attend once, through transformers' attention interface")
        return tape.graphs

    def _modules(self) -> list[tuple[str, nn.Module]]:
        model, skeleton = self._skeleton.model, self._skeleton
        return [
            each
            for part in (skeleton.trunk, skeleton.head)
            for each in model.get_submodule(part).named_modules(prefix=part)
        ]

    @contextmanager
    def _following(self, tape: Tape, attention: StaticAttention, modules: Modules) -> Iterator[None]:
        """Puts our attention and lookups in, and keeps the tape told which module is running."""
        config = self._skeleton.config
        tables = {id(each.weight): (name, each) for name, each in self._modules() if isinstance(each, nn.Embedding)}

        def look_up(ids: Tensor, weight: Tensor, *_: Any) -> Tensor:
            return modules.embedding(*tables[id(weight)], ids)

        transformers.AttentionInterface.register(IMPLEMENTATION, attention)
        with ExitStack() as stack:
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = IMPLEMENTATION
            stack.enter_context(_Lookups(look_up))
            stack.enter_context(naming_modules(tape, self._modules(), self._skeleton.trunk))
            yield

    def _tables(self, tape: Tape, width: int, _shard: int, prefix: str, rope: RopeTable) -> tuple[Tensor, Tensor]:
        pairs = len(rope.frequencies)
        names = (tape.graph.input(f"{prefix}position_ids_{table}", (1, 1, width, pairs)) for table in ("cos", "sin"))
        cos, sin = (tape.made(tape.graph.reshape(name, name, 1, width, pairs), 1, width, pairs) for name in names)
        return cos, sin

    def _zeros_from(self, name: str, given: Tensor) -> Tensor:
        """Only the shapes matter yet."""
        module = self._skeleton.model.get_submodule(name)
        return torch.zeros(type(module).forward(module, given.to("meta")).shape)

    def _refuse_experts(self) -> None:
        for name, _ in self._skeleton.model.get_submodule(self._skeleton.trunk).named_parameters():
            if "expert" in name:
                raise Unsupported("it is a mixture of experts, whose choices no static graph here can follow")

    def _rope(self, stated: Rope | None, rope: RopeTable) -> Rope:
        """Frequencies that none of the known types gives are listed, as longrope does."""
        theirs = np.array(rope.frequencies)
        if stated and stated.rope_type in ROPE_TYPES:
            ours = np.append(stated.frequencies(len(theirs), self._context), stated.amplitude)
            if np.allclose(ours, np.append(theirs, rope.amplitude), rtol=_SAME_FREQUENCY, atol=0):
                return stated
        factors = tuple((Rope().frequencies(len(theirs), 0) / np.maximum(theirs, 1e-30)).tolist())
        return Rope(rope_type="longrope", short_factor=factors, long_factor=factors, attention_factor=rope.amplitude)


class _Lookups(torch.overrides.TorchFunctionMode):
    """An embedding may do more than look its rows up, such as scale them. So just the lookup is stood in for."""

    def __init__(self, look_up: Callable[..., Tensor]) -> None:
        super().__init__()
        self._look_up = look_up

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._look_up(*args) if func is nn.functional.embedding else func(*args, **(kwargs or {}))
