"""Wrong logits, and nothing else to go by: which explanation wins, and which it cannot be told from."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from context_bins.contract.tensors import Array
from context_bins.findings import Finding
from context_bins.system.progress import log
from parity import policy
from parity.causes.explanation import Explanation, FreeValue
from parity.causes.fitting import fit_positive, roundings
from parity.causes.registry import Tried, catalogue
from parity.causes.symptoms.run import WrongRun
from parity.checks.contest import Contest
from parity.compare.logits.hosts import FaultyHost
from parity.compare.logits.race import Results
from parity.measure import is_nearer, lengths, typical
from parity.reference.model import Patch

_OTHER_GRAPHS = "The graphs here do not make that mistake, so the app would have to run other ones."


def explain_whole_run(contest: Contest, place: Finding) -> tuple[Finding, list[Finding]]:
    """The finding, and notes."""
    tried = _compete(contest)
    if tried.best is None:
        finding = replace(place, evidence=(*place.evidence, _nearest_in_words(contest)))
    else:
        finding = tried.best.at(replace(place, shard=None, tensor=None))
        finding = replace(finding, message=tried.best.worded("in every layer" if tried.best.layers else None))
    return replace(finding, values={**finding.values, "cost_kl": contest.run.added_kl}), tried.notes


def _compete(contest: Contest) -> Tried:
    """Fits and a graph's mistakes take a pass of the model each, so they are tried only while they could matter."""
    symptom = WrongRun(contest.run)
    fitting = list(_supported(contest, contest.finishers, symptom))
    is_settled = any(each.is_confirmed for each in fitting)
    for start in _starts(contest, among_finishers=is_settled):
        fitting[:0] = _fitted(symptom, start, start.free_value) if start.free_value else []
    fitting.sort(key=lambda each: each.free_value is not None)
    if contest.run.twin and not any(each.is_confirmed for each in fitting):
        fitting += _supported(contest, contest.on_the_shards, symptom)
    if contest.run.twin and any(each.is_confirmed for each in fitting):
        return Tried(fitting, [])
    log.info("Only the logits can say why, so each known mistake of a graph is now made in PyTorch.")
    of_the_graphs = catalogue().explain(symptom)
    for each in of_the_graphs.fitting:
        fitting.append(each.in_doubt(_OTHER_GRAPHS) if contest.run.twin and each.origin == "graph" else each)
    return Tried(fitting, of_the_graphs.notes)


def _supported(contest: Contest, finishers: Results, symptom: WrongRun) -> Iterator[Explanation]:
    """The best variant of each cause that has finished unbeaten, the nearest first."""
    ranked = sorted(finishers, key=lambda host: typical(finishers[host][:, 0]))
    seen = set()
    for host in (host for host in ranked if not is_nearer(finishers[ranked[0]][:, 0], finishers[host][:, 0])):
        entrant = contest.entrants[host]
        if entrant.cause not in seen and (support := symptom.support(entrant.patch or host, finishers[host])):
            yield replace(entrant, support=support)
        seen.add(entrant.cause)


def _starts(contest: Contest, among_finishers: bool) -> Iterator[Explanation]:
    """For each cause with a number in it, the variant that has come nearest, if it is nearer than no mistake."""
    results = contest.finishers if among_finishers else contest.results
    for host in contest.nearest({host: results[host] for host in results if contest.entrants[host].free_value}, 1):
        if contest.share_left(results[host]) < 1 or not among_finishers:
            yield contest.entrants[host]


def _fitted(symptom: WrongRun, start: Explanation, free: FreeValue) -> list[Explanation]:
    @cache
    def residual(value: float) -> Array:
        return symptom.residual(_mistake_of(free.explanation_at(value)))

    best = fit_positive(residual, np.array([free.value]))
    as_good = (each for each in roundings(best) if not is_nearer(lengths(residual(best)), lengths(residual(each))))
    fitted = free.explanation_at(next(as_good, best))
    support = symptom.test(_mistake_of(fitted))
    return (
        [replace(start, message=fitted.message, fix=fitted.fix, values=fitted.values, support=support)]
        if support
        else []
    )


def _mistake_of(explanation: Explanation) -> FaultyHost | Patch:
    """A patch takes one pass, and a host one for each step."""
    return explanation.patch or explanation.host or FaultyHost()


def _nearest_in_words(contest: Contest) -> str:
    if contest.best_lead <= policy.DECISIVE_LEAD or not contest.finishers:
        return "No known mistake reproduces it."
    host, errors = min(contest.finishers.items(), key=lambda result: contest.share_left(result[1]))
    return (
        f"No known mistake reproduces it. The nearest, {contest.entrants[host].cause}, still leaves "
        f"{contest.share_left(errors):.0%} of the difference."
    )
