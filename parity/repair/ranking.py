"""Findings by their effect, so that a harmless one is not offered as the reason for garbage."""

from dataclasses import replace

from context_bins.findings import Finding
from parity import policy
from parity.repair.costs import Costs
from parity.report.data import Report
from parity.report.words import effect_of


def with_costs(report: Report, costs: Costs) -> Report:
    """The faults' findings come first in the report."""
    findings = list(report.findings)
    for index, removed in costs.removed.items():
        alone = {"alone_kl": costs.alone[index]} if costs.alone[index] != removed else {}
        findings[index] = replace(findings[index], values={"cost_kl": removed, **alone, **findings[index].values})
    return replace(report, findings=findings, unaccounted_kl=_unaccounted(report, costs))


def _unaccounted(report: Report, costs: Costs) -> float | None:
    """The KL that the findings leave, if that is too much, and the greater part."""
    effects = [effect_of(each) for each in report.findings if _moves_the_logits(each)]
    accounted = effects[0] if costs.together is None and len(effects) == 1 else costs.together
    if accounted is None or report.logits is None:
        return None
    left = report.logits.kl - accounted
    return left if left > max(policy.MAX_KL, accounted) else None


def ranked(report: Report) -> Report:
    """Those that can spoil the text keep their order, since one may cause the next."""
    order = sorted(range(len(report.findings)), key=lambda index: -_weight(report.findings[index], report))
    return replace(
        report,
        findings=[report.findings[index] for index in order],
        planned_changes=[report.planned_changes[index] for index in order if report.planned_changes],
        repairs=[replace(each, findings=sorted(map(order.index, each.findings))) for each in report.repairs],
    )


def _weight(finding: Finding, report: Report) -> float:
    """One that was not measured may cost all that the others leave."""
    effect = effect_of(finding)
    if effect is None and report.logits and _moves_the_logits(finding):
        others = sum(effect_of(each) or 0 for each in report.findings if _moves_the_logits(each))
        effect = max(report.logits.kl - others, 0)
    return policy.MAX_KL if effect is None else min(effect, policy.MAX_KL)


def _moves_the_logits(finding: Finding) -> bool:
    """A wrong prompt, image or choice changes the ids, and the report's KL is from PyTorch on the same ids."""
    return finding.origin != "prompt" and finding.graph != "image" and finding.cause not in ("sampler", "logits-row")
