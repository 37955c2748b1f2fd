"""Large matrix products through oneDNN. For a few dozen rows, PyTorch's default takes up to three times as long."""

import torch
from torch import Tensor, nn

_LEAST_WEIGHTS = 500_000  # a smaller matrix gains nothing


class _OneDnnLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not input.numel() or input.device.type != "cpu" or {input.dtype, self.weight.dtype} != {torch.float32}:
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
