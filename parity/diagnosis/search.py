"""From local errors to findings: place one, find its cause, grant the reference that mistake, and look again."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from context_bins.contract.graphs import Graph
from context_bins.findings import Finding
from context_bins.system.progress import log
from parity.causes.registry import Explanation, explain, with_cause
from parity.causes.symptoms.leak import find_leak
from parity.causes.symptoms.outputs import WrongOutputs
from parity.compare.inputs.batches import MAX_EXACT
from parity.compare.outputs.ladder import Ladder
from parity.compare.outputs.local import LocalCheck, worst_excess
from parity.compare.outputs.quantized import another_recipe_explains
from parity.locate.divergence import Divergence, first_failure, layer_of, locate
from parity.locate.shrinking import Reproduction
from parity.measure import FACTOR

_MANY_WEIGHTS = 4  # this many weights that differ are another checkpoint, not so many faults
_FIXES = {
    "graph": "Compare that part of the exported graph with the PyTorch module; `--intermediates` lists every tensor.",
    "backend": "Run the same ids with `--backend htp` and `--intermediates`, and try another QNN release.",
    "unknown": "To go further, supply the ONNX source and a dump with all inputs.",
}


@dataclass(eq=False)
class Fault:
    """A finding, with what is needed to repair it."""

    finding: Finding
    explanation: Explanation | None = None
    graphs: list[Graph] = field(default_factory=list)  # in which it shows as a local error
    reproduction: Reproduction | None = None
    check: LocalCheck | None = None  # kept while it has no cause, in case one turns up elsewhere


def in_order(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=_when)


def _when(finding: Finding) -> tuple[int, int, bool]:
    return finding.step or 0, finding.shard or 0, finding.origin != "host"


class Diagnosis:
    def __init__(self, ladder: Ladder) -> None:
        self.ladder = ladder
        self.run = ""  # names the run that is being judged, if it is not the user's own
        self._runs: list[list[Fault]] = []
        self._other_checkpoint = False
        self.notes: dict[int, Finding] = {}
        self.unexplained = 0.0  # the worst local error that is left when the mistakes are granted

    @property
    def faults(self) -> list[Fault]:
        return [fault for run in self._runs for fault in sorted(run, key=lambda fault: _when(fault.finding))]

    @property
    def findings(self) -> list[Finding]:
        return [_with_extent(fault) for fault in self.faults]

    def add(self, host: list[Finding], checks: list[LocalCheck]) -> None:
        """The wrong inputs and the local checks of one conversation."""
        known = {(fault.finding.cause, fault.finding.cause or fault.finding.tensor) for fault in self.faults}
        self._runs.append([])
        for finding in host:
            if (finding.cause, finding.cause or finding.tensor) not in known:
                self._record(Fault(finding))
        for check in checks:
            for graph in dict.fromkeys(batch.graph for batch in check.batches):
                own = check
                if worst_excess(check.errors, check.rows_of(graph)) > FACTOR and not self._other_checkpoint:
                    own = self._search(check.of([batch for batch in check.batches if batch.graph is graph]), checks)
                rows = own.rows_of(graph)
                self.unexplained = max(
                    self.unexplained, *(float(each.error[rows].max()) for each in own.errors.values())
                )
        self._settle(checks)

    def _search(self, check: LocalCheck, checks: list[LocalCheck]) -> LocalCheck:
        """Find one graph's faults, and give the check with the explained ones granted."""
        graph = check.batches[0].graph
        check = self._without_leak(check)
        while not check.passes and not self._other_checkpoint:
            if (granted := self._grant_known(check)) is not None:
                check = granted
                continue
            log.debug("Looking for the cause in %s", graph.label)
            # Each look inside a graph on the backend takes a compile, so an unexplained fault gets only one.
            seen = any(fault.finding.origin == "backend" and fault.check for fault in self.faults)
            found = locate(check, replace(self.ladder, backend=None) if seen else self.ladder)
            explanation = explain(WrongOutputs(found, self.ladder, checks))
            if explanation is None and another_recipe_explains(check):
                message = (
                    f"Shard {graph.shard} stands out a little, no more than mixed precision or another recipe would."
                )
                self.notes.setdefault(graph.shard, replace(found.finding, message=message))
                break
            self._add_local(found, explanation)
            if not (explanation and explanation.tweak) or len(check.base) > 2 * _MANY_WEIGHTS:
                break
            check = check.of(check.batches, [*check.base, explanation.tweak])
        return check

    def _without_leak(self, check: LocalCheck) -> LocalCheck:
        if check.passes or (leak := find_leak(check)) is None or (explanation := explain(leak)) is None:
            return check
        graph = check.batches[0].graph
        if not (fault := next((each for each in self.faults if each.finding.cause == explanation.cause), None)):
            place = Finding("", step=leak.step.index, graph=graph.kind, shard=graph.shard, tensor=leak.spec.name)
            self._record(fault := Fault(with_cause(place, explanation), explanation))
        fault.graphs.append(graph)
        steps = [step for step, call in check.view.calls() if call.graph is graph and step.start in check.tokens]
        return check.of([check.batching.alone(step) for step in steps[:MAX_EXACT]])

    def _grant_known(self, check: LocalCheck) -> LocalCheck | None:
        """The check with a mistake found elsewhere granted, if that takes it past its first wrong output."""
        for fault in self.faults:
            if (
                fault.explanation
                and (tweak := fault.explanation.tweak)
                and not any(tweak is each for each in check.base)
            ):
                granted = check.of(check.batches, [*check.base, tweak])
                if granted.passes or _progress(granted) > _progress(check):
                    fault.graphs.append(check.batches[0].graph)
                    return granted
        return None

    def _add_local(self, found: Divergence, explanation: Explanation | None) -> None:
        finding = _explained(found.finding, explanation, found.check) if explanation else _unexplained(found.finding)
        opens_shard = finding.layer == found.graph.layers.start
        if same := next((fault for fault in self.faults if _is_same(fault.finding, finding, opens_shard)), None):
            same.graphs.append(found.graph)
            return
        open_ended = explanation is None or explanation.tweak is None
        self._record(
            Fault(finding, explanation, [found.graph], found.reproduction, found.check if open_ended else None)
        )
        weights = [
            fault for fault in self.faults if fault.finding.cause == "weights-differ" and fault.finding.confirmed
        ]
        if len(weights) >= _MANY_WEIGHTS:
            names = ", ".join(fault.finding.values["weight"] for fault in weights)
            self._blame_checkpoint(
                weights, f"The search stopped after these had all been found to differ: {names}.", True
            )

    def _settle(self, checks: list[LocalCheck]) -> None:
        for fault in [fault for fault in self._runs[-1] if fault.check and not fault.explanation]:
            self._adopt_later_cause(fault)
        layered = [check for check in checks if check.view.graph.cache]
        everywhere = len(layered) > 1 and all(not each.passes and _progress(each) < 2 for each in layered)
        open_ended = [fault for fault in self._runs[-1] if fault.check and not fault.explanation]
        right_on_host = any(graph.source and f.finding.origin != "graph" for f in open_ended for graph in f.graphs)
        if everywhere and open_ended and not right_on_host and not self._other_checkpoint:
            weights = [fault for fault in self._runs[-1] if fault.finding.cause == "weights-differ"]
            evidence = "Every shard differs from its very first layer on, and no single mistake reproduces that."
            self._blame_checkpoint([*open_ended, *weights], evidence, False)

    def _adopt_later_cause(self, fault: Fault) -> None:
        """A cause that showed only in a later call may explain an earlier fault too."""
        for later in self.faults:
            tweak, check = later.explanation and later.explanation.tweak, fault.check
            if later.explanation and tweak and check and check.of(check.batches, [*check.base, tweak]).passes:
                if _when(fault.finding) < _when(later.finding):
                    place = {
                        key: getattr(fault.finding, key) for key in ("step", "graph", "context", "shard", "tensor")
                    }
                    same_shard = fault.finding.shard == later.finding.shard
                    later.finding = (
                        replace(later.finding, **place)
                        if same_shard
                        else _explained(fault.finding, later.explanation, check)
                    )
                later.graphs += fault.graphs
                self._runs[-1].remove(fault)
                return

    def _blame_checkpoint(self, faults: list[Fault], evidence: str, confirmed: bool) -> None:
        first = min(faults, key=lambda fault: _when(fault.finding))
        for run in self._runs:
            run[:] = [fault for fault in run if fault is first or fault not in faults]
        first.graphs = list(self.ladder.graphs)
        first.finding = replace(
            first.finding,
            message=(
                f"The shards {'were' if confirmed else 'seem to have been'} made from another checkpoint than "
                f"the reference."
            ),
            origin="graph",
            cause="weights-differ",
            confirmed=confirmed,
            fix="Give --model the checkpoint and revision that were exported (base or chat?), or export this one.",
            evidence=(*first.finding.evidence, evidence),
        )
        self._other_checkpoint = True

    def _record(self, fault: Fault) -> None:
        if self.run:
            fault.finding = replace(
                fault.finding, evidence=(f"Seen in the run with {self.run}.", *fault.finding.evidence)
            )
        self._runs[-1].append(fault)


def _progress(check: LocalCheck) -> int:
    """How many outputs are right before the first wrong one."""
    return list(check.errors).index(first_failure(check)[1])


def _explained(place: Finding, explanation: Explanation, check: LocalCheck) -> Finding:
    finding = with_cause(place, explanation)
    if explanation.module:
        layer = layer_of(explanation.module, check)
        return replace(finding, layer=layer, layers=None if layer is None else (layer, layer))
    return finding


def _unexplained(place: Finding) -> Finding:
    first, last = place.layers or (None, None)
    where = place.module or (f"layer {first}" if first == last else f"layers {first} to {last}" if place.layers else "")
    where = f", in {where}" if place.module or place.layers else ""
    message = f"Shard {place.shard} gives other results than PyTorch for the same inputs{where}."
    return replace(
        place, message=message, fix=_FIXES[place.origin], evidence=(*place.evidence, "No known cause reproduces it.")
    )


def _is_same(old: Finding, new: Finding, opens_shard: bool) -> bool:
    """The same place in a shard's other graph, or an unexplained fault that the next shard starts with again."""
    if old.origin != new.origin or (new.cause and new.cause != old.cause):
        return False
    if old.module and new.module:
        in_any_layer = {re.sub(r"\.\d+\.", ".", module) for module in (old.module, new.module)}
        return old.module == new.module or (opens_shard and old.cause is None and len(in_any_layer) == 1)
    overlap = bool(old.layers and new.layers and old.layers[0] <= new.layers[1] and new.layers[0] <= old.layers[1])
    return (old.shard == new.shard and (overlap or not old.layers or not new.layers)) or bool(
        new.cause and new.values == old.values
    )


def _with_extent(fault: Fault) -> Finding:
    shards = sorted({graph.shard for graph in fault.graphs} - {fault.finding.shard})
    if not shards or fault.finding.cause == "weights-differ":
        return fault.finding
    also = "The same mistake also accounts for" if fault.explanation else "The same module is wrong from the start of"
    line = f"{also} shard {', '.join(map(str, shards))}."
    return replace(fault.finding, evidence=(*fault.finding.evidence, line))
