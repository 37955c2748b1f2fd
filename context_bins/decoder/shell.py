"""The model's own `forward` with its stages stood in for. That shows what it does around them, with no list of ours."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from context_bins.decoder.skeleton import Skeleton, Unsupported

Glue = Callable[[Tensor], Tensor]
Arguments = dict[str, Any]  # of a layer's call, by name, with the hidden state first
RunExtra = Callable[..., Tensor]  # gets the name of one of the skeleton's extras, and its inputs


@dataclass
class Seen:
    """What one `forward` gave to the stages, and returned."""

    layers: list[Arguments] = field(default_factory=list)
    before_head: Tensor = field(default_factory=lambda: torch.empty(0))
    logits: Tensor = field(default_factory=lambda: torch.empty(0))


@contextmanager
def standing_in(model: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for name, forward in forwards.items():
            module = model.get_submodule(name)
            module.forward = forward
            stack.callback(delattr, module, "forward")
        yield


def named_arguments(layer: nn.Module, given: tuple[Any, ...], keywords: Arguments) -> Arguments:
    parameters = list(inspect.signature(type(layer).forward).parameters)[1:]
    arguments = dict(zip(parameters, given, strict=False)) | keywords
    return {parameters[0]: arguments[parameters[0]]} | arguments


def cache_holding(tokens: int, layers: int) -> Any:
    """It has the length that masks are made for, and nothing in it."""
    cache, rows = transformers.DynamicCache(), torch.zeros(1, 1, tokens, 1)
    for layer in range(layers):
        cache.update(rows, rows, layer)
    return cache


def cache_keyword(model: nn.Module) -> str:
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


class Shell:
    def __init__(self, skeleton: Skeleton, run_extra: RunExtra) -> None:
        self.skeleton, self._run_extra = skeleton, run_extra

    def forward(
        self,
        positions: Tensor,
        past: int = 0,
        ids: Tensor | None = None,
        results: Mapping[str, Tensor] | None = None,
    ) -> Seen:
        """`positions` and `ids` are [1, rows]. `results` are what the embedding, final norm or head is to give."""
        return self._forward(positions, past, ids, results or {}, self._layers_give_tuples)

    @cached_property
    def glue(self) -> dict[str, Glue]:
        """By stage, what `forward` does to its result, such as a factor on the embedding or a cap on the logits."""
        skeleton = self.skeleton
        readings: dict[str, Callable[[Seen], Tensor]] = {
            skeleton.embedding: lambda seen: next(iter(seen.layers[0].values())),
            skeleton.final_norm: lambda seen: seen.before_head,
            skeleton.head: lambda seen: seen.logits,
        }
        found: dict[str, Glue] = {}
        for stage, read in readings.items():
            glue, probe = partial(self._after, stage, read), torch.linspace(-100, 100, self._width(stage))[None, None]
            if not torch.equal(glue(probe), probe):
                found[stage] = glue
        return found

    def _after(self, stage: str, read: Callable[[Seen], Tensor], result: Tensor) -> Tensor:
        positions = torch.arange(result.shape[1])[None]
        return read(self.forward(positions, results={stage: result.cpu()})).to(result.device)

    def _width(self, stage: str) -> int:
        model, skeleton = self.skeleton.model, self.skeleton
        if stage == skeleton.head:
            return int(model.get_submodule(stage).weight.shape[0])
        return int(model.get_submodule(skeleton.embedding).weight.shape[1])

    @cached_property
    def _layers_give_tuples(self) -> bool:
        """A `forward` that takes the first of a tuple gets too few axes from a tensor."""
        try:
            layers = self._forward(torch.arange(2)[None], 0, None, {}, False).layers
        except Exception:  # whatever it raises on the way
            return True
        return bool(next(iter(layers[-1].values())).ndim < next(iter(layers[0].values())).ndim)

    def _forward(
        self, positions: Tensor, past: int, ids: Tensor | None, results: Mapping[str, Tensor], as_tuples: bool
    ) -> Seen:
        skeleton, seen, rows = self.skeleton, Seen(), positions.shape[1]

        def result_of(stage: str) -> Tensor:
            return results[stage].clone() if stage in results else torch.zeros(1, rows, self._width(stage))

        def layer(name: str, *given: Any, **keywords: Any) -> Any:
            seen.layers.append(named_arguments(skeleton.model.get_submodule(name), given, keywords))
            hidden = next(iter(seen.layers[-1].values()))
            return (hidden, None, None) if as_tuples else hidden

        def head(hidden: Tensor) -> Tensor:
            seen.before_head = hidden
            return (
                result_of(skeleton.head)
                if skeleton.head in results
                else torch.zeros(1, 1, 1).expand(1, rows, self._width(skeleton.head))
            )

        forwards: dict[str, Callable[..., Any]] = {
            **{name: partial(self._run_extra, name) for name in skeleton.extras},
            **{name: partial(layer, name) for name in skeleton.layers},
            skeleton.embedding: lambda _: result_of(skeleton.embedding),
            skeleton.final_norm: lambda hidden: results.get(skeleton.final_norm, hidden),
            skeleton.head: head,
        }
        cache = {cache_keyword(skeleton.model): cache_holding(past, len(skeleton.layers))}
        with standing_in(skeleton.model, forwards):
            ids = torch.ones_like(positions) if ids is None else ids
            seen.logits = skeleton.model(input_ids=ids, position_ids=positions, use_cache=True, **cache).logits
        if len(seen.layers) != len(skeleton.layers):
            raise Unsupported("it does not call each of its layers once")
        return seen
