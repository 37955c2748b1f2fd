"""What each module of a decoder layer does, found by following its tensors through one call. Names play no part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers.activations import ACT2CLS

Role = Literal[
    "stream norm",  # reads the residual stream
    "query",
    "key",
    "value",
    "query norm",
    "key norm",
    "attention output",
    "gate",  # the matrix whose result goes into the activation
    "activation",
    "writer",  # a matrix whose result is added to the residual stream as it is
]
Sources = frozenset[str]  # the nearest modules that a tensor was made from
# Calls the layer, and gives the next hidden state, and the new keys and values if the layer has any.
CallLayer = Callable[[], tuple[Tensor, Sequence[Tensor]]]

_STREAM = "<residual stream>"
_ACTIVATIONS = tuple(entry[0] if isinstance(entry, tuple) else entry for entry in dict(ACT2CLS).values())


@dataclass(frozen=True)
class LayerRoles:
    """Modules go by their names within the layer. A fused matrix has several roles."""

    modules: Mapping[Role, Sequence[str]]
    sources: Mapping[str, Sources]  # of each module's input, in execution order
    of_the_result: Sources

    def having(self, *roles: Role) -> list[str]:
        return list(dict.fromkeys(name for role in roles for name in self.modules[role]))

    def readers_of(self, module: str) -> list[str]:
        """Those whose input is made of its result alone."""
        return [name for name, sources in self.sources.items() if sources == {module}]

    def last_addend(self, reader: str | None) -> str | None:
        """The module last added to that one's input, if it is a residual sum. None stands for the layer's result."""
        sources = self.of_the_result if reader is None else self.sources.get(reader, frozenset())
        addends = [name for name in self.sources if name in sources]
        return addends[-1] if addends and _STREAM in sources else None


def is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def find_roles(layer: nn.Module, call_layer: CallLayer) -> LayerRoles:
    leaves = {name: module for name, module in layer.named_modules() if _is_followed(module)}
    sources, of_the_result, of_the_cache = _follow(layer, leaves, call_layer)
    matrices = [name for name in sources if isinstance(leaves[name], nn.Linear)]
    norms = [name for name in sources if is_norm(leaves[name])]
    activations = [name for name in sources if isinstance(leaves[name], _ACTIVATIONS)]
    stream_norms = [name for name in norms if _STREAM in sources[name]]
    inner_norms = [name for name in norms if name not in stream_norms]

    def matrices_behind(nearest: Sources) -> list[str]:
        behind_norms = (sources[norm] for norm in inner_norms if norm in nearest)
        reached = nearest.union(*behind_norms)
        return [name for name in matrices if name in reached]

    def norms_after(projections: Sequence[str]) -> list[str]:
        return [norm for norm in inner_norms if not sources[norm].isdisjoint(projections)]

    keys, values = [matrices_behind(each) for each in of_the_cache] or ([], [])
    in_attention = [name for name in matrices if name.startswith(_attention_prefixes(layer))]
    outputs = in_attention[-1:]
    before_output = [name for output in outputs for name in matrices_behind(sources[output])]
    queries = [name for name in before_output if name not in (*keys, *values)] or keys  # or else fused with them
    modules: dict[Role, Sequence[str]] = {
        "stream norm": stream_norms,
        "query": queries,
        "key": keys,
        "value": values,
        "query norm": norms_after(queries),
        "key norm": norms_after(keys),
        "attention output": outputs,
        "gate": [name for activation in activations for name in matrices_behind(sources[activation])],
        "activation": activations,
        "writer": [name for name in matrices if name in of_the_result],
    }
    return LayerRoles(modules, sources, of_the_result)


def _is_followed(module: nn.Module) -> bool:
    has_weights = bool(list(module.parameters(recurse=False)))
    return not list(module.children()) and (has_weights or is_norm(module) or isinstance(module, _ACTIVATIONS))


def _attention_prefixes(layer: nn.Module) -> tuple[str, ...]:
    """Every attention module of transformers has the factor of its scores."""
    return tuple(f"{name}." for name, module in layer.named_modules() if hasattr(module, "scaling"))


def _follow(
    layer: nn.Module, leaves: Mapping[str, nn.Module], call_layer: CallLayer
) -> tuple[dict[str, Sources], Sources, list[Sources]]:
    """The sources of each leaf's input, in execution order; of the layer's result; and of its keys and values."""
    flow, by_leaf = _Dataflow(), dict[str, Sources]()

    def enter_layer(_: nn.Module, inputs: tuple[Any, ...]) -> None:
        flow.mark(inputs[0], frozenset([_STREAM]))

    def leave_leaf(name: str, _: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
        by_leaf[name] = flow.sources_of(inputs)
        flow.mark(result, frozenset([name]))

    with ExitStack() as stack, flow:
        stack.enter_context(layer.register_forward_pre_hook(enter_layer))
        for name, leaf in leaves.items():
            stack.enter_context(leaf.register_forward_hook(partial(leave_leaf, name)))
        result, cached = call_layer()
    return by_leaf, flow.sources_of(result), [flow.sources_of(rows) for rows in cached]


class _Dataflow(TorchFunctionMode):
    """Hands the sources of each operation's arguments on to its results."""

    def __init__(self) -> None:
        super().__init__()
        self._sources = WeakIdKeyDictionary()

    def sources_of(self, values: Any) -> Sources:
        return frozenset().union(*(self._sources.get(tensor, ()) for tensor in _tensors_in(values)))

    def mark(self, values: Any, sources: Sources) -> None:
        for tensor in _tensors_in(values):
            self._sources[tensor] = sources

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.mark(result, self.sources_of((args, kwargs)))
        return result


def _tensors_in(values: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
