"""Comparing a run with PyTorch: where it first goes wrong, and why."""

from parity.audit.auditor import Auditor
from parity.diff import diff_dumps
from parity.dumps import check_dump
from parity.evaluation import evaluate
from parity.hosted import check_hosted
from parity.report.data import Report
from parity.report.page import write_report
from parity.runs import check_run

__all__ = ["Auditor", "Report", "check_dump", "check_hosted", "check_run", "diff_dumps", "evaluate", "write_report"]
