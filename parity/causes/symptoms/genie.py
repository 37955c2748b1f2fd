"""What only a Genie state shows."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class FewerLayers:
    """The state has fewer layers than the bundle."""

    lacking: range  # those from the first wrong one on, as many as are not there
    shards: Mapping[int, range]  # the layers of each


@dataclass(frozen=True)
class AddedBos:
    """Genie puts this id before a prompt, if its config says so."""

    ids: list[int]
    bos: int
