"""What the first question yields."""

from dataclasses import dataclass
from typing import Literal

from context_bins.contract.tensors import Array
from parity.history.shard_view import ShardView
from qnn_runner.feeds import Step

Role = Literal[
    "ids",
    "hidden",
    "carried",
    "lookup",
    "image",
    "deepstack",
    "positions",
    "index",
    "mask",
    "cache",
    "state",
    "loaded",
    "logits",
    "poison",
]


@dataclass(frozen=True, eq=False)
class Mismatch:
    """An input of one call that is not what it should be."""

    role: Role
    view: ShardView
    step: Step
    tensor: str
    problem: str  # completes "`tensor` of shard 2 ..."
    layer: int | None = None
    otherwise: "Mismatch | None" = None  # the cache's fault, if the mask is right after all
    slots: Array | None = None  # for a mask or cache: the slot that should hold each earlier token in sight
