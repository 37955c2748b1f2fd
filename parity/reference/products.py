"""Large matrix products through oneDNN. For a few dozen rows, PyTorch's default takes up to three times as long."""

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 500_000  # a smaller matrix gains nothing


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_float_on_cpu = input.device.type == "cpu" and {input.dtype, self.weight.dtype} == {torch.float32}
        # oneDNN's operator has no derivative, and autograd would take it for zero.
        if torch.is_grad_enabled() or not is_float_on_cpu or not input.numel():
            return super().forward(input)
        rows, weight = input.contiguous(), self.weight.contiguous()
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, self.bias, "none", [], "")
        return result


def speed_up_products(stage: nn.Module) -> None:
    if not torch.backends.mkldnn.is_available():
        return
    for module in stage.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            module.__class__ = _OneDnnLinear
