"""What a cause's test yields, and how that becomes a finding."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from context_bins.findings import Finding, Origin
from context_bins.system.words import numbered
from parity.causes.proof import Proof, Support

if TYPE_CHECKING:
    from parity.compare.logits.hosts import FaultyHost
    from parity.reference.model import Patch


@dataclass(frozen=True)
class Mistake:
    """One that several layers may make. How far it reaches is known only when the search is over, so it is worded
    then. Two sightings are of one mistake if these are equal."""

    template: str  # has the facts as fields, and {where}
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class FreeValue:
    """A number in a mistake that can be fitted."""

    value: float
    explanation_at: Callable[[float], "Explanation"]


@dataclass(frozen=True, eq=False)
class Explanation:
    message: str | Mistake
    fix: str
    support: Support
    values: Mapping[str, Any] = field(default_factory=dict)
    preferred: bool = False  # among rivals that cannot be told apart
    layers: Collection[int] = ()  # in which the mistake has been seen so far
    shard: int | None = None
    module: str | None = None
    node: str | None = None
    tensor: str | None = None
    patch: "Patch | None" = None  # makes the reference commit the mistake
    host: "FaultyHost | None" = None  # that commits it, where only the logits show
    free_value: "FreeValue | None" = None
    also: tuple["Explanation", ...] = ()  # further mistakes, without which this one does not fit
    cause: str = ""  # the registry fills these three in
    origin: Origin = "unknown"
    shown_by: str = ""

    @property
    def is_confirmed(self) -> bool:
        return isinstance(self.support, Proof)

    def in_doubt(self, reason: str) -> "Explanation":
        also = tuple(each.in_doubt(reason) for each in self.also)
        return replace(self, support=self.support.in_doubt(reason), also=also)

    def worded(self, where: str | None = None) -> str:
        if isinstance(self.message, str):
            return self.message
        seen = f"in {numbered('layer', self.layers)}" if self.layers else f"in {self.module}"
        return self.message.template.format(where=where or seen, **self.message.facts)

    def at(self, place: Finding) -> Finding:
        """Every finding with a cause is made here."""
        return replace(
            place,
            message=self.worded(),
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
