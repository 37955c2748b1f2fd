"""The modules that are written whole: matrices and tables, whose weights go from file to file, and RMS norms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from context_bins.decoder.skeleton import Unsupported
from context_bins.decoder.weights import Weights
from graph_split.blocks import Norm, rms_norm
from graph_split.tracing.tape import Tape
from graph_split.writer import transposed

_SAME = 1e-5
_GATINGS: tuple[Callable[..., Tensor], ...] = (
    lambda norm, rows, gate: norm(rows) * nn.functional.silu(gate),
    lambda norm, rows, gate: norm(rows * nn.functional.silu(gate)),
)


def is_streamed(module: nn.Module) -> bool:
    """Its weights are never loaded into the model."""
    return isinstance(module, nn.Embedding) or (isinstance(module, nn.Linear) and _is_a_product(module))


def _is_a_product(linear: nn.Linear) -> bool:
    """A subclass is judged by what it does."""
    if type(linear).forward is nn.Linear.forward:
        return True
    small = {
        name: torch.linspace(-1, 2, 2**each.ndim).reshape([2] * each.ndim) for name, each in linear.named_parameters()
    }
    rows = torch.tensor([[[0.3, -1.7]]])
    return torch.allclose(torch.func.functional_call(linear, small, rows), nn.functional.linear(rows, **small))


@contextmanager
def naming_modules(tape: Tape, modules: Sequence[tuple[str, nn.Module]], outside: str = "") -> Iterator[None]:
    """Keeps the tape told which module is running."""
    running = [outside]

    def enter(name: str, *_: Any) -> None:
        running.append(name)
        tape.module = name

    def leave(*_: Any) -> None:
        running.pop()
        tape.module = running[-1]

    with ExitStack() as stack:
        for name, module in modules:
            stack.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            stack.enter_context(module.register_forward_hook(leave))
        yield


class Modules:
    def __init__(self, tape: Tape, weights: Weights, ids: Tensor, norm: Norm) -> None:
        self._tape, self._weights, self._ids, self._norm = tape, weights, ids, norm

    def stand_in(self, name: str, module: Any) -> Callable[..., Tensor] | None:
        if isinstance(module, nn.Linear) and is_streamed(module):
            return partial(self._linear, name, module)
        if type(module).__name__.endswith("NormGated"):
            return self._gated_norm(name, module)
        gain = _rms_gain(module) if type(module).__name__.endswith("Norm") else None
        return None if gain is None else partial(self._rms_norm, name, module, gain)

    def _gated_norm(self, name: str, module: Any) -> Callable[..., Tensor] | None:
        """Its rows are often so small that fp16 would lose their squares."""
        rows, gate = torch.randn(2, 1, 2, len(module.weight), generator=torch.Generator().manual_seed(0))
        plain = partial(
            nn.functional.rms_norm, normalized_shape=module.weight.shape, weight=module.weight, eps=_epsilon(module)
        )
        for form in _GATINGS:
            if torch.allclose(module(rows, gate), form(plain, rows, gate), _SAME, _SAME):
                return partial(form, partial(self._rms_norm, name, module, module.weight))
        return None

    def embedding(self, name: str, module: nn.Embedding, ids: Tensor) -> Tensor:
        tape = self._tape
        if not torch.equal(ids, self._ids):
            raise Unsupported(f"{name} looks up something other than the tokens")
        table = tape.weight(f"{name}.weight", lambda: self._weights[f"{name}.weight"])
        rows = tape.graph.node(name, "Gather", table, tape.graph.input("input_ids", ids.shape, "int32"))
        return tape.made(rows, *ids.shape, module.embedding_dim)

    def _linear(self, name: str, module: nn.Linear, rows: Tensor) -> Tensor:
        tape = self._tape
        matrix = tape.weight(f"{name}.weight", lambda: transposed(self._checked(f"{name}.weight", module.weight)))
        result = tape.graph.node(name, "MatMul", tape.name_of(rows), matrix)
        if module.bias is not None:
            bias = tape.weight(f"{name}.bias", lambda: self._checked(f"{name}.bias", module.bias))
            result = tape.graph.node(name, "Add", result, bias)
        return tape.made(result, *rows.shape[:-1], module.out_features)

    def _checked(self, name: str, empty: Tensor) -> Any:
        with _disable_current_modes():
            return self._weights.of_shape(name, tuple(empty.shape))

    def _rms_norm(self, name: str, module: nn.Module, gain: Tensor, rows: Tensor) -> Tensor:
        tape, size = self._tape, rows.shape[-1]
        stored = tape.weight(f"{name}.weight", lambda: gain.expand(size).numpy())
        flat = rows.reshape(1, -1, size) if rows.ndim > 3 else rows  # HTP gets some norms of four axes wrong
        normed = rms_norm(tape.graph, name, tape.name_of(flat), stored, _epsilon(module), self._norm, None)
        return tape.made(normed, *flat.shape).reshape(rows.shape)


def _epsilon(norm: nn.Module) -> float:
    return float(getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or 0)


def _rms_gain(norm: Any) -> Tensor | None:
    """If it does just what an RMS norm does, to large rows and to tiny ones. Some keep their gain less 1."""
    weight = getattr(norm, "weight", None)
    if list(norm.children()) or (weight is not None and weight.ndim != 1):
        return None
    size = 8 if weight is None else len(weight)
    rows = (1 + torch.randn(1, 2, size, generator=torch.Generator().manual_seed(0))) * torch.tensor([[3], [1e-3]])
    try:
        theirs = norm(rows)
    except (TypeError, RuntimeError):  # it takes a gate too, or rows of another size
        return None
    normed = nn.functional.rms_norm(rows, [size], eps=_epsilon(norm))
    gains = [torch.ones(1)] if weight is None else [weight, 1 + weight]
    return next((gain for gain in gains if torch.allclose(theirs, normed * gain, _SAME, _SAME)), None)
