"""A value that leaves fp16's range."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.proof import Proof
from parity.causes.registry import explains
from parity.causes.symptoms.outputs import WrongOutputs
from parity.reference.noise import EveryResult
from parity.reference.patches import epsilon_name, is_norm

Place = Literal["square", "sum", "elsewhere"]  # the first two are in the norms

# Each limit, and what a value beyond it becomes. HTP has no infinity and uses its exponent for one more doubling.
# IEEE hardware saturates, or gives infinity.
_RANGES = ((131008.0, 131008.0), (65504.0, 65504.0), (65504.0, math.inf))
_NORM_FIX = (
    "Export each norm as one node (RMSNormalization; `export --norm fused`), which HTP computes without overflow."
)
_FIX = "Scale the values down before that operation, or quantize the model to 16-bit integers."


@dataclass(eq=False)
class _Overflow:
    """A patch that limits values, and notes the modules where that made a difference."""

    limit: float
    beyond: float
    place: Place
    peaks: dict[str, float] = field(default_factory=dict)

    def __call__(self, name: str, stage: nn.Module, stack: ExitStack) -> None:
        if self.place == "elsewhere":
            self._limit_all_but_norms(name, stage, stack)
            return
        for path, module in stage.named_modules(prefix=name):
            if is_norm(path, module):
                module.register_forward_hook(
                    lambda norm, inputs, result, at=path: self._norm(at, norm, inputs[0], result)
                )

    def _limit_all_but_norms(self, name: str, stage: nn.Module, stack: ExitStack) -> None:
        running = [name]  # the modules that are being called, the innermost last

        def leave(*_: Any) -> None:
            running.pop()

        def limit(values: Tensor) -> Tensor:
            return values if "norm" in running[-1] else self._limited(running[-1], values)

        for path, module in stage.named_modules(prefix=name):
            module.register_forward_pre_hook(lambda *_, at=path: running.append(at))
            module.register_forward_hook(leave)
        stack.enter_context(EveryResult(limit))

    def _norm(self, path: str, norm: Any, rows: Tensor, result: Tensor) -> Tensor:
        """The norm's own result, rescaled to what the limited mean square gives."""
        bias, epsilon = getattr(norm, "bias", None), getattr(norm, epsilon_name(norm))
        if isinstance(norm, nn.LayerNorm):
            rows = rows - rows.mean(-1, keepdim=True)
        total = self._limited(path, rows * rows).sum(-1, keepdim=True)
        if self.place == "sum":
            total = self._limited(path, total)
        right_mean, limited_mean = (rows * rows).mean(-1, keepdim=True), total / rows.shape[-1]
        factor = torch.sqrt((right_mean + epsilon) / (limited_mean + epsilon))
        rescaled: Tensor = result * factor if bias is None else (result - bias) * factor + bias
        return rescaled

    def _limited(self, path: str, values: Tensor) -> Tensor:
        is_over = (values.abs() > self.limit) & (values > policy.BLOCKED_SCORE)
        if not is_over.any():
            return values
        self.peaks.setdefault(path, float(values[is_over].abs().max()))
        return torch.where(is_over, values.sign() * self.beyond, values)


@explains(WrongOutputs, "fp16-overflow", "backend")
def saturated(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.targets.precision.floats != "float16":
        return
    for place in get_args(Place):
        for limit, beyond in _RANGES:
            overflow = _Overflow(limit, beyond, place)
            if proof := symptom.prove(overflow):
                yield _explanation(overflow, proof)


def _explanation(overflow: _Overflow, proof: Proof) -> Explanation:
    module, peak = next(iter(overflow.peaks.items()))
    what = {
        "square": f"an input of {math.sqrt(peak):.0f} is squared to",
        "sum": "the squares add up to",
        "elsewhere": "a value reaches",
    }[overflow.place]
    in_a_norm = overflow.place != "elsewhere"
    return Explanation(
        f"In {module}, {what} {peak:.3g}. fp16 ends at {overflow.limit:.0f} there, so the result is wrong.",
        _NORM_FIX if in_a_norm else _FIX,
        proof,
        {"peak": peak, "limit": overflow.limit, "in_a_norm": in_a_norm},
        module=module,
        patch=overflow,
    )
