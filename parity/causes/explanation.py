"""What a cause's test yields, and how that becomes a finding."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from context_bins.contract.graphs import Edit
from context_bins.findings import Finding, Origin
from parity.causes.proof import Proof, Support

if TYPE_CHECKING:
    from parity.reference.model import Patch

# In a message, this stands for "in layers 0-3" or "in every layer", which is known only when the search is over.
WHERE = "<where>"


@dataclass(frozen=True, eq=False)
class Explanation:
    message: str
    fix: str
    support: Support
    values: Mapping[str, Any] = field(default_factory=dict)
    preferred: bool = False  # among rivals that cannot be told apart
    layers: Collection[int] = ()  # that WHERE stands for, so far
    shard: int | None = None
    module: str | None = None
    node: str | None = None
    tensor: str | None = None
    patch: "Patch | None" = None  # makes the reference commit the mistake
    edit: Edit | None = None  # cures the ONNX graphs of it
    also: tuple["Explanation", ...] = ()  # further mistakes, without which this one does not fit
    cause: str = ""  # the registry fills these two in
    origin: Origin = "unknown"

    @property
    def is_confirmed(self) -> bool:
        return isinstance(self.support, Proof)

    def in_doubt(self, reason: str) -> "Explanation":
        also = tuple(each.in_doubt(reason) for each in self.also)
        return replace(self, support=self.support.in_doubt(reason), also=also)

    def at(self, place: Finding) -> Finding:
        """Every finding with a cause is made here."""
        return replace(
            place,
            message=self.message,
            origin=place.origin if self.origin == "unknown" else self.origin,
            cause=self.cause,
            confirmed=self.is_confirmed,
            shard=self.shard or place.shard,
            module=self.module or place.module,
            node=self.node or place.node,
            tensor=self.tensor or place.tensor,
            fix=self.fix or None,
            evidence=(*place.evidence, self.support.evidence),
            values=self.values,
        )
