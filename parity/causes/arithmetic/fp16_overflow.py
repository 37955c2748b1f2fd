"""A value that leaves fp16's range."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from torch import Tensor, nn

from context_bins.graph_files.onnx_files import constants
from context_bins.graph_files.qdq import prune
from context_bins.graph_files.topology import producers
from parity.causes.registry import Explanation, explains
from parity.causes.symptoms.outputs import WrongOutputs, epsilon_name, is_norm
from parity.reference.noise import EveryResult

# HTP has no infinity and uses its exponent for one more doubling. IEEE hardware saturates, or gives infinity.
_RANGES = ((131008.0, 131008.0), (65504.0, 65504.0), (65504.0, math.inf))


@dataclass
class _Overflow:
    """A tweak that limits values, and notes the first module where that made a difference."""

    limit: float
    beyond: float
    where: str  # "square" or "sum" in the norms, or "anywhere" else
    peaks: dict[str, float] = field(default_factory=dict)

    def __call__(self, name: str, stage: nn.Module, stack: ExitStack) -> None:
        running = [name]
        for path, module in stage.named_modules(prefix=name):
            module.register_forward_pre_hook(lambda *_, path=path: running.append(path))
            if self.where != "anywhere" and is_norm(path, module):
                module.register_forward_hook(lambda norm, inputs, _, path=path: self._norm(path, norm, inputs[0]))
            module.register_forward_hook(lambda *_: running.__delitem__(-1))
        if self.where == "anywhere":
            stack.enter_context(
                EveryResult(lambda values: values if "norm" in running[-1] else self._limited(running[-1], values))
            )

    def _norm(self, path: str, norm: Any, rows: Tensor) -> Tensor:
        bias = getattr(norm, "bias", None)
        rows = rows if bias is None else rows - rows.mean(-1, keepdim=True)
        total = self._limited(path, rows * rows).sum(-1, keepdim=True)
        mean = (self._limited(path, total) if self.where == "sum" else total) / rows.shape[-1]
        normed: Tensor = rows / torch.sqrt(mean + getattr(norm, epsilon_name(norm))) * norm.weight
        return normed if bias is None else normed + bias

    def _limited(self, path: str, values: Tensor) -> Tensor:
        over = (values.abs() > self.limit) & (values > -1e8)  # a blocked score is meant to be that low
        if not over.any():
            return values
        self.peaks.setdefault(path, float(values[over].abs().max()))
        return torch.where(over, values.sign() * self.beyond, values)


@explains(WrongOutputs, "fp16-overflow", "backend")
def saturated(symptom: WrongOutputs) -> Iterator[Explanation]:
    if symptom.ladder.precision.floats != "float16" or symptom.found.finding.origin == "graph":
        return
    for where in ("square", "sum", "anywhere"):
        for limit, beyond in _RANGES:
            if proof := symptom.prove(overflow := _Overflow(limit, beyond, where)):
                module, peak = next(iter(overflow.peaks.items()))
                what, fix, edit = _advice(where, peak)
                message = f"In {module}, {what} {peak:.3g}. fp16 ends at {limit:.0f} there, so the result is wrong."
                yield Explanation(
                    message, fix, proof, {"peak": peak, "limit": limit}, module=module, tweak=overflow, edit=edit
                )


def _advice(where: str, peak: float) -> tuple[str, str, Callable[[onnx.ModelProto], None] | None]:
    if where == "anywhere":
        return (
            "a value reaches",
            "Scale the values down before that operation, or quantize the model to 16-bit integers.",
            None,
        )
    fix = "Export each norm as one node (RMSNormalization; `export --norm fused`), which HTP computes without overflow."
    what = f"an input of {math.sqrt(peak):.0f} is squared to" if where == "square" else "the squares add up to"
    return what, fix, _fuse_norms


def _fuse_norms(model: onnx.ModelProto) -> None:
    """Mul(Div(x, Sqrt(Add(ReduceMean(square of x), epsilon))), weight) -> one node."""
    made_by, known = producers(model.graph), constants(model.graph)

    def operand(node: onnx.NodeProto | None, op: str) -> onnx.NodeProto | None:
        return (
            next((made_by[name] for name in node.input if name in made_by and made_by[name].op_type == op), None)
            if node
            else None
        )

    for node in (node for node in model.graph.node if node.op_type == "Mul"):
        divide = operand(node, "Div")
        add = operand(operand(divide, "Sqrt"), "Add")
        weight, epsilon = ([name for name in each.input if name in known] if each else [] for each in (node, add))
        if divide and operand(add, "ReduceMean") and weight and epsilon and not uses_external_data(known[epsilon[0]]):
            settings = {"epsilon": numpy_helper.to_array(known[epsilon[0]]).item(), "axis": -1}
            # ONNX Runtime's spelling of RMSNormalization, which needs no newer opset.
            node.CopyFrom(
                helper.make_node(
                    "SimplifiedLayerNormalization", [divide.input[0], *weight], node.output, node.name, **settings
                )
            )
    prune(model)
