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
    # A wrong prompt or sampler changes the ids, and the report's KL is from PyTorch on the same ids.
    effects = [effect_of(each) for each in report.findings if each.origin != "prompt" and each.cause != "sampler"]
    accounted = effects[0] if costs.together is None and len(effects) == 1 else costs.together
    if accounted is None or report.logits is None:
        return None
    left = report.logits.kl - accounted
    return left if left > max(policy.MAX_KL, accounted) else None


def ranked(report: Report) -> Report:
    """Those that can spoil the text, or whose cost is not known, keep their order: one may cause the next."""
    order = sorted(range(len(report.findings)), key=lambda index: -_weight(report.findings[index]))
    return replace(
        report,
        findings=[report.findings[index] for index in order],
        planned_changes=[report.planned_changes[index] for index in order if report.planned_changes],
        repairs=[replace(each, findings=sorted(map(order.index, each.findings))) for each in report.repairs],
    )


def _weight(finding: Finding) -> float:
    effect = effect_of(finding)
    return policy.MAX_KL if effect is None else min(effect, policy.MAX_KL)
