"""Where PyTorch runs, and how much it can hold there."""

import torch

from context_bins.findings import QnnRunnerError
from context_bins.system.limits import memory_budget


def torch_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    except Exception as error:  # PyTorch has an exception type for each way that a device can be missing.
        reason = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
        raise QnnRunnerError(
            f"PyTorch {torch.__version__} cannot use the device {name!r} ({reason}). "
            "Install a build of PyTorch for your GPU, or leave --reference-device out."
        ) from error
    return device


def memory_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory_budget()
