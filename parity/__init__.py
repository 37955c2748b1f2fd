"""Comparing a run with PyTorch: where it first goes wrong, and why. docs/architecture.md has the map."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.audit.auditor import Auditor
    from parity.builds import compare_bundles
    from parity.diff import diff_dumps
    from parity.dumps import check_dump
    from parity.evaluation import evaluate
    from parity.fixing import fix_bundle
    from parity.hosted import check_hosted
    from parity.report.data import Report
    from parity.report.page import write_report
    from parity.runs import check_run
    from parity.states.genie import check_genie
    from parity.states.llama_cpp import check_llama_cpp

__all__ = [
    "Auditor",
    "Report",
    "check_dump",
    "check_genie",
    "check_hosted",
    "check_llama_cpp",
    "check_run",
    "compare_bundles",
    "diff_dumps",
    "evaluate",
    "fix_bundle",
    "write_report",
]

# Each name is imported when it is first used: torch takes seconds, and `diff_dumps` has no need of it.
_MODULES = {
    "Auditor": "parity.audit.auditor",
    "Report": "parity.report.data",
    "check_dump": "parity.dumps",
    "check_genie": "parity.states.genie",
    "check_hosted": "parity.hosted",
    "check_llama_cpp": "parity.states.llama_cpp",
    "check_run": "parity.runs",
    "compare_bundles": "parity.builds",
    "diff_dumps": "parity.diff",
    "evaluate": "parity.evaluation",
    "fix_bundle": "parity.fixing",
    "write_report": "parity.report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
