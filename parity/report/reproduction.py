"""The smallest subgraph that a backend still gets wrong, to send upstream."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from context_bins.contract.tensors import Array, plain_name
from context_bins.system.files import write_json
from parity import policy
from parity.measure import decibels
from qnn_runner.programs import Program


@dataclass(frozen=True)
class RightRange:
    """The inputs for which a backend gets an operator right. An end is None where no wrong one was found."""

    low: float | None
    high: float | None
    clamp: tuple[float | None, float | None] | None  # limits well inside it that change no result, if there are any


@dataclass(frozen=True, eq=False)
class Reproduction:
    program: Program
    inputs: Mapping[str, Array]
    output: str
    on_cpu: Array
    on_backend: Array
    error: float
    limit: float  # the error that a healthy backend may have
    node: str | None  # if it is a single one
    operator: str | None = None  # that one's
    right_range: RightRange | None = None  # if that works on each value by itself

    @property
    def peak(self) -> float:
        """The largest value that goes in or should come out. Blocked scores are meant to be huge."""
        tensors = [*self.inputs.values(), self.on_cpu]
        return float(max(np.abs(values[values > policy.BLOCKED_SCORE]).max(initial=0) for values in tensors))

    def write(self, folder: Path, versions: Mapping[str, str], backend: str) -> None:
        folder.mkdir()
        self.program.save(folder)
        files = {name: f"input_{index}_{plain_name(name)[-80:]}.npy" for index, name in enumerate(self.inputs)}
        for name, file in files.items():
            np.save(folder / file, self.inputs[name])
        np.save(folder / "output_on_cpu.npy", self.on_cpu)
        np.save(folder / "output_on_backend.npy", self.on_backend)
        facts = {"backend": backend, "inputs": files, "output": self.output, "decibels": decibels(self.error)}
        write_json(folder / "reproduction.json", {"format": 1, **facts, "versions": dict(versions)})
