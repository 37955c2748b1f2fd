"""What is on disk: bundles, their tensor contracts, and compiling them to context binaries."""

import os

# ONNX Runtime reads this when it is first imported, and otherwise sends telemetry from Linux builds.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.reader import open_bundle
from context_bins.compiling import qnn
from context_bins.compiling.compiler import compile_bundle
from context_bins.compiling.hub_compiler import compile_on_hub
from context_bins.findings import Finding, QnnRunnerError

__all__ = ["Bundle", "Finding", "QnnRunnerError", "compile_bundle", "compile_on_hub", "open_bundle", "qnn"]
