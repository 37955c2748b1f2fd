"""How likely an output is, under the model as it is or with a mistake in its RoPE."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from context_bins.contract.tensors import Array
from context_bins.decoder.weights import whole_model
from context_bins.findings import QnnRunnerError
from context_bins.model.checkpoint import Checkpoint
from context_bins.system.limits import check_memory, memory_budget
from context_bins.system.progress import log
from parity import policy
from parity.reference.devices import memory_on

Mistake = Callable[[Any, ExitStack], None]

# Each has an equal share of the false alarms.
TESTS = ("the bare prompt", "RoPE's pairing", "all the rarer suspects", "a hidden stop token", "an early end")


@dataclass(frozen=True)
class Scores:
    """In nats. `surprise` has an entry for each output token; the others also one for what follows the last."""

    surprise: Array
    entropy: Array
    top: Array
    stop: Array  # the log probability of any stop token


class Scorer:
    def __init__(self, checkpoint: Checkpoint, stop_ids: Sequence[int], device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._device, dtype = device, _widest_that_fits(checkpoint, device)
        try:
            self.model = whole_model(checkpoint, dtype).to(device)
        except QnnRunnerError:
            raise
        except Exception as error:  # transformers reports a bad model with many exception types.
            reason = str(error).strip().partition("\n")[0]
            raise QnnRunnerError(
                f"transformers cannot load {checkpoint.ref.name} as a causal model: {reason} Check MODEL."
            ) from error
        self._stop_ids = list(stop_ids)
        self.vocabulary = self.model.get_input_embeddings().num_embeddings
        self.context: int = getattr(self.model.config, "max_position_embeddings", None) or 1 << 20

    def score(self, prompt: Sequence[int], output: Sequence[int], mistake: Mistake | None = None) -> Scores:
        with torch.no_grad(), ExitStack() as stack:
            if mistake:
                mistake(self.model, stack)
            ids = torch.tensor([[*prompt, *output]], device=self._device)
            logits = self.model(ids, logits_to_keep=len(output) + 1).logits
        if logits.isnan().any():
            raise QnnRunnerError("The model itself gives NaN logits in PyTorch. Check its weights.")
        logs = logits[0, -len(output) - 1 :].float().cpu().log_softmax(-1)
        chosen = logs[torch.arange(len(output)), torch.tensor(list(output), dtype=torch.long)]
        entropy = torch.special.entr(logs.exp()).sum(-1)
        return Scores(
            np.minimum(-chosen.numpy(), policy.WORST_SURPRISE),
            entropy.numpy(),
            logs.argmax(-1).numpy(),
            logs[:, self._stop_ids].logsumexp(-1).numpy(),
        )


def _widest_that_fits(checkpoint: Checkpoint, device: torch.device) -> torch.dtype:
    weights = sum(math.prod(checkpoint.shape(name)) for name in checkpoint.names)
    if 4 * weights <= min(memory_budget(), memory_on(device)) / 2:  # it is loaded on the host, wherever it runs
        return torch.float32
    check_memory(2 * weights, f"Loading {checkpoint.ref.name}", "Close other programs, or use a larger machine.")
    if 2 * weights > memory_on(device):
        raise QnnRunnerError(f"{checkpoint.ref.name} does not fit on {device}. Leave --reference-device out.")
    log.info("To save memory, the model is run in bfloat16.")
    return torch.bfloat16
