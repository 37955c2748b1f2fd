"""What produced a trace, at what precision, and what else can run its calls."""

from dataclasses import dataclass

import numpy as np

from context_bins.bundle import Bundle
from parity.noise import Precision
from qnn_runner.backends.protocol import Backend
from qnn_runner.trace import Trace


@dataclass(frozen=True)
class Ladder:
    name: str  # a backend's, or "dump"
    precision: Precision
    host_precision: Precision  # of the ONNX source on ONNX Runtime
    backend: Backend | None = None


def ladder_for_run(bundle: Bundle, backend: Backend) -> Ladder:
    return Ladder(backend.name, Precision(backend.precision), Precision(), backend)


def ladder_for_dump(bundle: Bundle, trace: Trace) -> Ladder:
    return Ladder("dump", Precision("float32" if ran_in_float32(trace) else "float16"), Precision())


def ran_in_float32(trace: Trace) -> bool:
    """No dump says what ran it, but float32 outputs of fp16 arithmetic have 13 empty low bits."""
    for call in trace:
        for spec in call.graph.outputs:
            if call.graph.cache and spec.dtype == "float32" and spec.name in call.outputs:
                values = call.outputs[spec.name]
                if (telling := np.isfinite(values) & (values != 0)).any():
                    return bool(np.mean(values[telling].view(np.uint32) & 0x1FFF != 0) > 0.5)
    return False
