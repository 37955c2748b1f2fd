"""Findings as somebody needs them who has a GGUF's keys and llama.cpp's flags to change."""

from collections.abc import Sequence
from dataclasses import replace

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from parity.describe.orders import Order
from parity.describe.simple_maps import in_order
from parity.reference.model import Reference

_CONVERT = "Convert the model again with llama.cpp's `convert_hf_to_gguf.py`."
_FIXES = {
    "template-missing": (
        "Run llama.cpp with `--conversation --jinja`. If the GGUF has no `tokenizer.chat_template`, convert the model "
        "again, or add `--chat-template-file` with the model's."
    ),
    "template-mismatch": (
        "Run llama.cpp with `--jinja` and no `--chat-template`. If the GGUF's `tokenizer.chat_template` is not the "
        "model's, convert it again, or add `--chat-template-file` with the model's."
    ),
    "tokenizer-mismatch": f"Check `tokenizer.ggml.pre` and `tokenizer.ggml.add_bos_token`. {_CONVERT}",
}
_FLAGS = {  # that do it, where the file's keys are right
    "rope-theta": "`--rope-freq-base`",
    "rope-scaling": "`--rope-scaling`, `--rope-scale`, `--rope-freq-scale` and the `--yarn` flags",
    "norm-epsilon": "`--override-kv`",
    "config-field": "`--override-kv`",
}
_OF_THE_RUNTIME = (
    "The file's keys and weights are the model's, so it is in llama.cpp or its flags. Run it again with `--device "
    "none`, `--flash-attn off` and an f16 cache, and put them back one by one. Leave out `--lora` and `--override-kv`."
)


def in_llama_cpps_words(findings: Sequence[Finding], bundle: Bundle, reference: Reference) -> list[Finding]:
    """What the file shows and the run shows too is told once, with the run's evidence."""
    told: list[Finding] = []
    for finding in findings:
        same = next((index for index, each in enumerate(told) if _are_one(each, finding)), None)
        if same is None:
            told.append(finding)
        elif "key" in finding.values or finding.cause == "rope-scaling":
            evidence, values = (*told[same].evidence, finding.message), {**told[same].values, **finding.values}
            told[same] = replace(told[same], origin="graph", fix=finding.fix, evidence=evidence, values=values)
    is_the_file_right = not any(each.step is None and each.origin == "graph" for each in findings)
    return [_worded(each, findings, bundle, reference, is_the_file_right) for each in told]


def _are_one(seen: Finding, read: Finding) -> bool:
    is_the_same_key = "key" not in seen.values or seen.values["key"] == read.values.get("key")
    return seen.cause not in (None, "weights-differ") and seen.cause == read.cause and is_the_same_key


def _worded(
    finding: Finding, all_findings: Sequence[Finding], bundle: Bundle, reference: Reference, is_the_file_right: bool
) -> Finding:
    is_in_the_file = any(each.cause == finding.cause and each.step is None for each in all_findings)
    if _is_the_other_pairing(finding, bundle, reference):
        message = (
            "The GGUF's `attn_q` and `attn_k` pair their channels for RoPE otherwise than llama.cpp does in this "
            "architecture."
        )
        evidence = (finding.message.replace("The graph's", "Its", 1), *finding.evidence)
        return replace(finding, cause="rope-pairing", message=message, evidence=evidence, fix=_CONVERT)
    if finding.cause == "weights-differ" and finding.node:
        fix = f"Check the file's hash. {_CONVERT}"
        message = finding.message.replace("The graph's", "The GGUF's", 1)
        return replace(finding, message=message, fix=f"{fix} If it is of a tuned model, give that with --model.")
    if finding.cause in _FIXES:
        return replace(finding, fix=_FIXES[finding.cause])
    if finding.cause in _FLAGS and not is_in_the_file:
        message = finding.message.replace("The graph", "llama.cpp", 1)
        fix = f"The GGUF's keys are right, so leave out {_FLAGS[finding.cause]}."
        return replace(finding, origin="host", message=message, fix=fix)
    if finding.step is not None and finding.origin != "prompt" and not is_in_the_file:
        if is_the_file_right:
            return replace(finding, origin="host" if finding.origin == "host" else "backend", fix=_OF_THE_RUNTIME)
        return replace(finding, fix="Mend what is wrong in the file, and check again.")
    return finding


def _is_the_other_pairing(finding: Finding, bundle: Bundle, reference: Reference) -> bool:
    size = bundle.graphs[0].cache[0].head_size
    slips = [in_order(order, "output").words for order in (Order("interleaved", size), Order("deinterleaved", size))]
    modules = [name.rpartition(".")[0] for name in finding.values.get("weights", [finding.values.get("weight", "")])]
    return finding.values.get("slip") in slips and all(reference.has_role(each, "query", "key") for each in modules)
