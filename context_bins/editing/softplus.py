"""Softplus as plain arithmetic. HTP's own is up to 5% off near -2, where a recurrent layer's decay often comes from."""

from collections.abc import Callable

from context_bins.editing.model_file import ModelFile

OPERATOR = "Softplus"
_NEGLIGIBLE = 20.0  # e to the minus this. HTP's Exp is wrong from -88 down
_LAST_POWER = 13  # of a series in z, which is at most 1/3: enough for float32


def softplus(node: Callable[..., str], number: Callable[[float], str], tensor: str) -> str:
    """relu(x) + log(1 + e^-|x|). fp16 would lose a sum so near 1, so that logarithm is the series of 2 atanh(z)."""
    small = node("Exp", node("Neg", node("Clip", node("Abs", tensor), "", number(_NEGLIGIBLE))))
    z = node("Div", small, node("Add", small, number(2)))
    square, series = node("Mul", z, z), number(2 / _LAST_POWER)
    for power in range(_LAST_POWER - 2, 0, -2):
        series = node("Add", node("Mul", square, series), number(2 / power))
    return node("Add", node("Relu", tensor), node("Mul", z, series))


def write_out(file: ModelFile) -> None:
    for node in [node for node in file.graph.node if node.op_type == OPERATOR]:
        node.input[0] = softplus(
            file.add, lambda value: file.constant(value, file.source.arithmetic.floats), node.input[0]
        )
        node.op_type = "Identity"
