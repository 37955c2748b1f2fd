"""Fixes that point an app's author to the function of the generated header which does the job."""

from dataclasses import replace

from context_bins.findings import Finding

_FUNCTIONS = {  # by how the cause's name starts
    "rope-": "qnn_fill_rope",
    "position-": "qnn_fill_rope",
    "mask-": "qnn_fill_mask",
    "kv-": "qnn_update_cache",
    "encoding-": "qnn_convert",
    "dtype-": "qnn_put",
    "logits-": "qnn_read_logits",
}


def with_the_headers_function(finding: Finding) -> Finding:
    function = next((name for start, name in _FUNCTIONS.items() if (finding.cause or "").startswith(start)), None)
    if function is None or finding.origin != "host":
        return finding
    offer = f"`qnn-runner header BUNDLE` writes this bundle's rules in words, and `{function}` for a host in C."
    return replace(finding, fix=f"{finding.fix or ''} {offer}".strip())
