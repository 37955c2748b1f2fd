"""What each fault costs in KL: PyTorch runs the same ids with all the faults, and then with each left out."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.model.logits import kl_divergence
from context_bins.system.progress import track
from parity.basis.rebased import basis_of
from parity.compare.comparison import ConversationResult
from parity.diagnosis.faults import Fault
from parity.history.fed import has_positions
from parity.history.segments import segments_of
from parity.history.shard_view import ShardView
from parity.reference.forward import ShardByShard
from parity.reference.model import Patch, Reference


@dataclass(frozen=True)
class Costs:
    """Mean KL, by the fault's index. One that cannot be measured by itself has no entry."""

    removed: Mapping[int, float]  # how much goes when it alone is taken away
    alone: Mapping[int, float]  # how much it adds where there is no other: one gross fault hides another
    together: float | None  # None unless every fault could be put into PyTorch


@dataclass(frozen=True)
class _Injection:
    """How PyTorch is made to have a fault: by patches, by the RoPE tables as fed, or else by the error that is left
    in those shards' results."""

    shards: frozenset[int]
    patches: tuple[Patch, ...] = ()
    by_tables: bool = False

    @property
    def by_error(self) -> bool:
        return not (self.patches or self.by_tables)


def measure_costs(reference: Reference, checked: ConversationResult, faults: Sequence[Fault]) -> Costs:
    injections = _injections(checked, faults) if _can_be_simulated(reference, checked) else {}
    if not injections:
        return Costs({}, {}, None)
    simulation, every = _Simulation(reference, checked, injections), frozenset(injections)
    apart = [index for index in injections if simulation.is_apart(index)]
    wanted = [every, frozenset[int](), *(every - {index} for index in apart), *(frozenset({index}) for index in apart)]
    kl = {present: simulation.kl(present) for present in track([*dict.fromkeys(wanted)], "Measuring each fault's cost")}
    healthy = kl[frozenset()]
    return Costs(
        removed={index: max(kl[every] - kl[every - {index}], 0.0) for index in apart},
        alone={index: max(kl[frozenset({index})] - healthy, 0.0) for index in apart},
        together=max(kl[every] - healthy, 0.0) if len(injections) == len(faults) else None,
    )


def _can_be_simulated(reference: Reference, checked: ConversationResult) -> bool:
    conversation = checked.sequence.conversation
    has_a_sound_basis = not (checked.drift.in_another_basis or basis_of(reference).rests_on_the_rows)
    return reference.fits_in_memory and has_a_sound_basis and conversation.unbroken == len(conversation.ids)


def _injections(checked: ConversationResult, faults: Sequence[Fault]) -> dict[int, _Injection]:
    found = {index: each for index, fault in enumerate(faults) if (each := _injection(checked, fault))}
    if sum(each.by_tables for each in found.values()) > 1:
        found = {index: replace(each, by_tables=False) for index, each in found.items()}
    return {index: each for index, each in found.items() if not each.by_error or _shows_errors(checked)}


def _injection(checked: ConversationResult, fault: Fault) -> _Injection | None:
    """None for one that leaves this conversation's logits as they are, or that only the logits have shown."""
    finding, views = fault.finding, checked.sequence.views
    wrong_shards = {shard for _, shard in checked.wrong_calls}
    if fault.graphs:
        used = {call.graph for view in views for _, call in view.calls()}
        shards = frozenset(graph.shard for graph in used.intersection(fault.graphs)) & wrong_shards
        patches = tuple(dict.fromkeys(each.patch for each in fault.explanations if each.patch))
        # A patch acts on every token, and a fault may be in one of a shard's graphs alone.
        is_whole = fault.check is None and {graph for graph in used if graph.shard in shards} <= set(fault.graphs)
        return _Injection(shards, patches if is_whole else ()) if shards else None
    place = finding.step, finding.shard, finding.tensor
    roles = {each.role for each in checked.mismatches if (each.step.index, each.view.graph.shard, each.tensor) == place}
    if roles - {"logits"}:
        shards = frozenset(each.view.graph.shard for each in checked.mismatches if each.role in roles)
        by_tables = roles == {"positions"} and all(_shows_tables(views[shard - 1]) for shard in shards)
        return _Injection(shards, by_tables=by_tables)
    if roles or checked.chain or (finding.step, finding.shard) not in checked.wrong_calls:
        return None
    return _Injection(frozenset(shard for shard in wrong_shards if shard >= (finding.shard or 0)))


def _shows_tables(view: ShardView) -> bool:
    return sum(has_positions(call) for _, call in view.calls()) == len(view.conversation.steps)


def _shows_errors(checked: ConversationResult) -> bool:
    """A shard's error is put down to its fault, so the rounding of its weights must be known, and left out of it."""
    views, rounded = checked.sequence.views, {check.view.graph.shard for check in checked.checks if check.base}
    knows_the_rounding = all(view.graph.shard in rounded for view in views if view.graph.layers)
    are_numbers = all(np.isfinite(_results(checked, view)).all() for view in views)
    return (
        bool(checked.drift.logits) and are_numbers and (knows_the_rounding or not checked.targets.precision.weight_bits)
    )


def _results(checked: ConversationResult, view: ShardView) -> Array:
    filled = checked.drift.filled_logits
    return filled if view.graph.predicts and filled is not None else view.exit


class _Simulation:
    """It has the graphs' quantized weights where they are known. The first run must have every fault."""

    def __init__(self, reference: Reference, checked: ConversationResult, injections: Mapping[int, _Injection]) -> None:
        self._reference, self._checked, self._injections = reference, checked, injections
        self._views = checked.sequence.views
        known = self._views[-1].exit_known
        self._scored = known if known.any() else ~known
        self._rounding = {check.view.graph.shard: check.base for check in checked.checks}
        self._errors: dict[int, Array] = {}  # by shard
        self._error_owners = self._owners_by_shard()
        self._expected = self._logits((), rounding={})

    def is_apart(self, index: int) -> bool:
        """Two faults that are known only by the same shard's error are not."""
        return all(owners == {index} for owners in self._error_owners.values() if index in owners)

    def kl(self, present: Collection[int]) -> float:
        if not present and not any(self._rounding.values()):
            return 0.0
        return float(kl_divergence(self._expected, self._logits(present, self._rounding)).mean())

    def _owners_by_shard(self) -> dict[int, set[int]]:
        """The error of a shard whose result was not seen is taken at the next one that was."""
        owners, waiting = {}, set[int]()
        for view in self._views:
            shard = view.graph.shard
            waiting |= {index for index, each in self._injections.items() if each.by_error and shard in each.shards}
            if waiting and (view.exit_known.all() or view.graph.predicts):
                owners[shard], waiting = waiting, set()
        return owners

    def _logits(self, present: Collection[int], rounding: Mapping[int, Sequence[Patch]]) -> Array:
        reference, sequence = self._reference, self._checked.sequence
        run = ShardByShard(reference, sequence.conversation.ids)
        for view in self._views:
            shard = view.graph.shard
            here = [self._injections[index] for index in sorted(present) if shard in self._injections[index].shards]
            patches = [*rounding.get(shard, ()), *(patch for each in here for patch in each.patches)]
            tables = (view.cos, view.sin) if any(each.by_tables for each in here) else sequence.tables
            before, run = run, ShardByShard(reference, run.entry, patches)
            run.shared = before.shared
            run.run(view.graph, segments_of(replace(sequence, tables=tables), len(run.entry), reference.host_window))
            if self._error_owners.get(shard, set()).intersection(present):
                run.entry = run.entry + self._errors.setdefault(shard, _results(self._checked, view) - run.entry)
        return np.asarray(run.entry[self._scored])
