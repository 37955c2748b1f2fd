"""What a quantized bundle loses, on text that it was not calibrated on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from graph_split.quantizing.calibration import through_the_shards
from graph_split.quantizing.texts import Windows, held_out_windows
from qnn_runner.backends.ort import OrtBackend


@dataclass(frozen=True)
class Quantization:
    """What a quantized export chose, and how far it is from the float graphs on ONNX Runtime's CPU."""

    kl: float  # the mean over the tokens, in nats
    kl_stderr: float
    top1: float  # the share of tokens after which both would choose the same
    tokens: int
    steps: tuple[str, ...]  # of "rotated", "smoothed" and "gptq"
    in_4_bits: float  # the share of the layers' weights
    in_16_bits: float
    in_blocks: float
    embedding_bits: int
    cache_bits: int
    in_fp16: tuple[str, ...]  # activations
    size: int  # of the weights' files, in bytes


@dataclass(frozen=True, eq=False)
class HeldOut:
    windows: Windows
    logits: list[Array]  # of the float graphs, before a recipe has touched them

    @classmethod
    def of(cls, plain: Bundle) -> "HeldOut":
        windows = held_out_windows(plain)
        return cls(windows, _logits(plain, windows, "Running the float shards"))

    def score(self, bundle: Bundle) -> tuple[float, float, float, int]:
        """The first four fields of a `Quantization`."""
        kl, agrees = np.concatenate([*self._by_step(bundle)], axis=1)
        return float(kl.mean()), float(kl.std() / math.sqrt(max(len(kl) - 1, 1))), float(agrees.mean()), len(kl)

    def _by_step(self, bundle: Bundle) -> Iterator[Array]:
        for expected, observed in zip(self.logits, _logits(bundle, self.windows, "Measuring shards"), strict=True):
            yield np.array([kl_divergence(expected, observed), expected.argmax(axis=1) == observed.argmax(axis=1)])


def _logits(bundle: Bundle, windows: Windows, label: str) -> list[Array]:
    with OrtBackend() as backend:
        return through_the_shards(bundle, backend, windows, 0, label)
