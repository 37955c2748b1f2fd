"""Comparing a run with PyTorch: where it first goes wrong, and why."""

from parity.report import Report
from parity.runs import check_run

__all__ = ["Report", "check_run"]
