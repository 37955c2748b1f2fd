"""The two documented forms of a dump."""

from pathlib import Path

import numpy as np

from .host import Step


def write_tensors(steps: list[Step], folder: Path) -> None:
    for index, step in enumerate(steps):
        for shard, call in enumerate(step.calls, start=1):
            for side, tensors in (("in", call.inputs), ("out", call.outputs)):
                target = folder / f"step_{index:04}" / f"shard_{shard}" / side
                target.mkdir(parents=True)
                for name, tensor in tensors.items():
                    tensor.tofile(target / f"{name.replace('/', '_')}.raw")


def write_logits(steps: list[Step], folder: Path) -> None:
    folder.mkdir(parents=True)
    for index, step in enumerate(steps):
        np.array(step.ids, np.int32).tofile(folder / f"{index}.ids")
        step.logits.astype(np.float32).tofile(folder / f"{index}.logits")
