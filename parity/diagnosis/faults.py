"""What has been found so far. Each stage of the search takes one of these values and returns the next."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from context_bins.contract.graphs import Graph
from context_bins.findings import Finding, distinct
from context_bins.system.words import numbered
from parity.causes.explanation import Explanation, Mistake
from parity.compare.outputs.local import LocalCheck
from parity.diagnosis.order import when
from parity.report.reproduction import Reproduction


@dataclass(frozen=True, eq=False)
class Fault:
    """A finding, with what is needed to find it again elsewhere, and to repair it."""

    finding: Finding  # a local error has only its place, cause and evidence here. `as_finding` words it
    explanations: tuple[Explanation, ...] = ()  # one for each time that it was explained, in another layer or graph
    graphs: tuple[Graph, ...] = ()  # in which it shows as a local error
    layers: frozenset[int] = frozenset()  # in which it was shown
    reproduction: Reproduction | None = None
    check: LocalCheck | None = None  # kept while no patch reproduces it, in case a cause turns up elsewhere
    later_places: tuple[Finding, ...] = ()  # at which it was seen again

    @property
    def is_unexplained(self) -> bool:
        return self.check is not None and not self.explanations

    @property
    def _mistake(self) -> Mistake | None:
        """If it is one that layers may repeat."""
        messages = (each.message for each in self.explanations[:1] if each.layers)
        return next((message for message in messages if isinstance(message, Mistake)), None)

    def is_same_as(self, other: "Fault") -> bool:
        """`other` is a later sighting: in a shard's other graph, or of a mistake that layers repeat."""
        old, new = self.finding, other.finding
        if old.origin != new.origin or new.cause not in (None, old.cause):
            return False
        if other._mistake is not None and other._mistake == self._mistake:
            return True
        if old.module and old.module == new.module:
            return True
        if old.cause is None and old.shard != new.shard:
            return self._place_in_its_shard == other._place_in_its_shard is not None
        if old.module and new.module:
            return False
        if new.cause and new.values == old.values:
            return True
        return old.shard == new.shard and _may_overlap(old.layers, new.layers)

    def casts_doubt_on(self, other: "Fault") -> bool:
        """This one is unexplained. A cause that fits its like in one shard alone may only mimic it there. A weight
        that was read is no guess."""
        is_a_guess = bool(other.explanations) and other.finding.confirmed and "weight" not in other.finding.values
        return is_a_guess and bool(self.finding.module) and self._place_in_its_shard == other._place_in_its_shard

    @property
    def _place_in_its_shard(self) -> object:
        """What an unexplained fault that layers repeat has in common in all shards. The search of each ends there."""
        place = self.finding
        if place.module:
            return tuple(map(_in_any_layer, place.between[:1] if place.between else [place.module]))
        if place.layers is None or not self.graphs or place.layers[0] != self.graphs[0].layers.start:
            return None
        return place.layers[1] - place.layers[0]  # how far into the shard it first shows

    def joined(self, other: "Fault") -> "Fault":
        return replace(
            self,
            explanations=(*self.explanations, *other.explanations),
            graphs=(*self.graphs, *other.graphs),
            layers=self.layers | other.layers,
            later_places=(*self.later_places, other.finding),
        )

    def also_in(self, graph: Graph) -> "Fault":
        """A patch that helps in another shard is one that is made in every layer."""
        is_new_shard = all(each.shard != graph.shard for each in self.graphs)
        return replace(
            self, graphs=(*self.graphs, graph), layers=self.layers.union(graph.layers if is_new_shard else ())
        )

    def as_finding(self, layer_count: int) -> Finding:
        """Worded, with how far the fault was seen to reach."""
        finding, evidence = self.finding, list(self.finding.evidence)
        if self.is_unexplained:
            evidence.append("No known cause reproduces it.")
        shards = {graph.shard for graph in self.graphs} - {finding.shard or 0}
        if shards and self.explanations:
            evidence.append(f"The same mistake also accounts for {numbered('shard', shards)}.")
        elif shards and not finding.cause:
            others = {each.shard: each for each in reversed(self.later_places) if each.shard in shards}
            evidence += [f"Shard {shard} differs in the same way{_where(others[shard])}." for shard in sorted(others)]
        values = {**finding.values, "wrong_layers": sorted(self.layers)} if self.layers else finding.values
        return replace(finding, message=self._worded(layer_count), evidence=tuple(evidence), values=values)

    def _worded(self, layer_count: int) -> str:
        if self._mistake:
            is_everywhere = len(self.layers) == layer_count > 1
            return self.explanations[0].worded(
                "in every layer" if is_everywhere else f"in {numbered('layer', self.layers)}"
            )
        if self.finding.message:
            return self.finding.message
        return f"{self.graphs[0].title} gives other results than PyTorch for the same inputs{_where(self.finding)}."


def _where(place: Finding) -> str:
    if place.between:
        return ", in the residual add between {} and {}".format(*place.between)
    if place.module:
        return f", in {place.module}"
    if place.layers is None:
        return ""
    first, last = place.layers
    return f", in layer {first}" if first == last else f", in layers {first} to {last}"


def _in_any_layer(module: str) -> str:
    return re.sub(r"\.\d+\.", ".", module)


def _may_overlap(first: tuple[int, int] | None, second: tuple[int, int] | None) -> bool:
    return first is None or second is None or (first[0] <= second[1] and second[0] <= first[1])


@dataclass(frozen=True)
class SearchState:
    faults: tuple[Fault, ...] = ()
    notes: tuple[Finding, ...] = ()
    unexplained: float = 0.0  # the worst local error that is left when the mistakes are granted
    has_given_up: bool = False  # too many weights differ for a search to tell anything more

    def adding(self, *faults: Fault) -> "SearchState":
        return replace(self, faults=(*self.faults, *faults))

    def recording(self, fault: Fault) -> "SearchState":
        """A fault that has been seen before, in whichever shard, is still one."""
        same = next((known for known in self.faults if known.is_same_as(fault)), None)
        return self.replacing(same, same.joined(fault)) if same else self.adding(fault)

    def replacing(self, old: Fault, new: Fault) -> "SearchState":
        return replace(self, faults=tuple(new if fault is old else fault for fault in self.faults))

    def without(self, *faults: Fault) -> "SearchState":
        return replace(self, faults=tuple(fault for fault in self.faults if fault not in faults))

    def noting(self, notes: Iterable[Finding]) -> "SearchState":
        return replace(self, notes=tuple(distinct([*self.notes, *notes])))

    def sorted_after(self, count: int) -> "SearchState":
        """Steps count from 0 again in each run, so the faults of earlier runs stay first."""
        later = sorted(self.faults[count:], key=lambda fault: when(fault.finding))
        return replace(self, faults=(*self.faults[:count], *later))
