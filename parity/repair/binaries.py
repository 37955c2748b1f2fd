"""Binaries that are wrong although their source is right."""

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from parity.repair.remedies import has_source, mends
from parity.repair.working_copy import WorkingCopy


def _is_in_a_binary(finding: Finding, bundle: Bundle) -> object:
    """The backend would overflow, or get an operator wrong, in a new binary just the same."""
    is_the_files_alone = finding.origin == "backend" and finding.cause not in ("fp16-overflow", "kernel")
    return is_the_files_alone and finding.shard and has_source(bundle) and bundle.graphs[0].binary


@mends(_is_in_a_binary, "Compile that shard again from its ONNX source.")
def compiled_again(finding: Finding, copy: WorkingCopy) -> None:
    copy.compile_again([finding.shard or 1])
