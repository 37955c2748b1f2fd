"""Logits alone: every known mistake of a host competes with the healthy explanation, and so does each dead layer."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import groupby

from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.results.table import Row, Subject
from context_bins.system.progress import track
from parity import policy
from parity.causes.explanation import Explanation
from parity.causes.registry import catalogue
from parity.causes.symptoms.host import UnseenHost
from parity.causes.symptoms.run import WrongRun
from parity.compare.comparison import Comparison
from parity.compare.logits.hosts import FaultyHost, HostCall
from parity.compare.logits.race import Results, race
from parity.compare.logits.twin import behind_faulty_hosts, takes_any_host
from parity.compare.logits.whole_run import WholeRun
from parity.compare.outputs.chain import ChainCheck
from parity.measure import is_nearer, lead, typical

_VARIANTS, _FIRST_TOKENS, _FINALISTS = 3, 4, 5  # how much is run on the shards themselves
_SUSPECT = "One mistake fits the logits a little better than none, as it may where binaries clip. {}"
_ODD_TOKENS = "Some tokens' logits are further off than rounding explains, as they may be where the graphs clip."
_TO_TELL = "Dump every shard's inputs and outputs."


@dataclass(frozen=True, eq=False)
class Contest:
    run: WholeRun
    entrants: Mapping[FaultyHost, Explanation]
    results: Results
    notes: Sequence[Finding]  # on causes that could not be entered

    @property
    def finishers(self) -> Results:
        return {host: errors for host, errors in self.results.items() if len(errors) == len(self.run.healthy_errors)}

    @cached_property
    def best_lead(self) -> float:
        """Of any mistake over the healthy explanation."""
        lead_of, (app, *twin) = WrongRun(self.run).lead_of, self.run.healthy_errors.T
        in_pytorch = max(map(lead_of, self.finishers.values()), default=0.0)
        if in_pytorch > policy.DECISIVE_LEAD or not (twin and is_nearer(twin[0], app)):
            return in_pytorch
        return max(in_pytorch, *map(lead_of, self.on_the_shards.values()), 0.0)

    @cached_property
    def on_the_shards(self) -> Results:
        """Each cause's nearest variants again, with the shards in place of PyTorch. The first tokens thin them out."""
        run, tokens = self.run, self.run.observed.tokens
        if not (run.twin and run.precision.weight_bits and takes_any_host(run.reference, run.sequence)):
            return {}
        with behind_faulty_hosts(run.reference, run.sequence) as logits:
            hosts = track(self.nearest(self.results, _VARIANTS), "Making the nearest mistakes with the shards")
            at_first = {host: run.errors(logits(host, tokens[:_FIRST_TOKENS])) for host in hosts}
            return {host: run.errors(logits(host, tokens)) for host in self.nearest(at_first, 1)[:_FINALISTS]}

    def nearest(self, results: Results, count: int) -> list[FaultyHost]:
        """So many variants of each cause, the nearest first."""
        shares = {host: self.share_left(errors) for host, errors in results.items() if len(errors)}
        seen, hosts = Counter[str](), []
        for host in sorted(shares, key=shares.__getitem__):
            seen[cause := self.entrants[host].cause] += 1
            hosts += [host] if seen[cause] <= count else []
        return hosts

    def share_left(self, errors: Array) -> float:
        """Of the healthy explanation's error, over the tokens that a host has reached."""
        return typical(errors[:, 0]) / typical(self.run.healthy_errors[: len(errors), 0])

    @cached_property
    def twins_lead(self) -> float:
        """Over the app, in nearness to PyTorch, when the app may be noisier. It shows faults that nothing explains."""
        if self.run.twin is None:
            return 0.0
        app, twin = self.run.healthy_errors.T
        return lead(policy.FACTOR * (self.run.healthy_noise if is_nearer(twin, app) else twin), app)

    @property
    def suspect(self) -> Explanation | None:
        """A mistake that fits better than none, where no twin tells whether that is just a trait of the shards."""
        healthy, finishers = self.run.healthy_errors[:, 0], {} if self.run.twin else self.finishers
        nearer = [host for host, errors in finishers.items() if is_nearer(errors[:, 0], healthy)]
        return self.entrants[min(nearer, key=lambda host: typical(finishers[host]))] if nearer else None

    @property
    def shows_a_fault(self) -> bool:
        return max(self.best_lead, self.twins_lead) > policy.DECISIVE_LEAD

    @cached_property
    def live_layers(self) -> set[int]:
        """Those that do something: the logits are nearer to the model with them than without."""
        layers = range(len(self.run.reference.layers))
        hosts = {layer: FaultyHost(partial(_without, layer)) for layer in layers}
        results = race(self.run, [[host] for host in hosts.values()], "Trying whether a dead layer would show")
        dead = {layer: results[host][:, 0] for layer, host in hosts.items()}
        healthy = self.run.healthy_errors[:, 0]
        return {layer for layer in layers if is_nearer(healthy[: len(dead[layer])], dead[layer])}


Contests = Mapping[ChainCheck, Contest]


def hold_contests(comparisons: Mapping[str, Comparison]) -> Contests:
    chains = [checked.chain for each in comparisons.values() for checked in each.conversations if checked.chain]
    return {chain: _hold(chain.whole_run) for chain in chains if chain.whole_run and not chain.passes_sharply}


def contest_rows(contests: Contests) -> Iterator[Row]:
    for index, (chain, contest) in enumerate(contests.items()):
        for rival, its_lead in (("known mistakes", contest.best_lead), ("its twin", contest.twins_lead)):
            yield Row.measured(Subject("run", f"{index + 1} against {rival}"), its_lead, policy.DECISIVE_LEAD)
        if not (contest.shows_a_fault or chain.accuses) and (contest.suspect or not chain.passes):
            message = _SUSPECT.format(contest.suspect.worded()) if contest.suspect else _ODD_TOKENS
            yield Row.blocked(Subject("run", f"{index + 1} against clipping"), message, _TO_TELL)


def _hold(run: WholeRun) -> Contest:
    supposed = catalogue().explain(UnseenHost(run.reference, run.sequence))
    entrants = {each.host: each for each in supposed.fitting if each.host}
    families = [list(hosts) for _, hosts in groupby(entrants, key=lambda host: entrants[host].cause)]
    return Contest(run, entrants, race(run, families, "Trying known mistakes"), supposed.notes)


def _without(layer: int, call: HostCall) -> HostCall:
    return replace(call, dead_layer=layer) if layer in call.graph.layers else call
