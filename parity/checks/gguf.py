"""What a GGUF says by itself: its keys, its template and its weights, and what their rounding loses."""

from collections.abc import Iterator, Sequence

from context_bins.bundles.bundle import Bundle
from context_bins.findings import Finding
from context_bins.inspection.gguf_keys import against_the_config
from context_bins.model.logits import kl_divergence
from context_bins.results.table import Row, Subject
from context_bins.runtimes.gguf_file import GgufFile, read_gguf
from context_bins.system.words import some_of
from parity import policy
from parity.causes.registry import all_that_fit, catalogue
from parity.causes.symptoms.many_weights import ManyWeights, ReadWeights
from parity.causes.symptoms.prompt import OtherIds
from parity.checks.prompt import judging_tokenizer
from parity.checks.result import CheckResult
from parity.compare.true_tokenizer import TrueTokenizer
from parity.compare.weights.stored import StoredWeights
from parity.reference.forward import FreeRun
from qnn_runner.templates import DEFAULT_PROMPT, named_template
from qnn_runner.tokenizer import render_template

_TEMPLATE, _ADDS_BOS, _STOP_KEYS = "tokenizer.chat_template", "tokenizer.ggml.add_bos_token", ("eos", "eot", "eom")
_WEIGHTS, _LOSS = Subject("file", "of weights"), Subject("loss", "by the file's weights")
_LOSS_TOKENS = 256


def check_file(bundle: Bundle, weights: StoredWeights) -> CheckResult:
    gguf, checkpoint = read_gguf(bundle.folder), weights.plain.checkpoint
    rows = [Row.with_findings(Subject("config", "of the model"), against_the_config(gguf, checkpoint.folder))]
    if tokenizer := judging_tokenizer(bundle, checkpoint):
        rows.append(Row.with_findings(Subject("config", "of the tokenizer"), _on_the_tokens(gguf, bundle, tokenizer)))
    if weights.unmatched and not weights.differing:
        message = f"No tensor of the file could be identified as {some_of(weights.unmatched)}."
        return CheckResult([*rows, Row.blocked(_WEIGHTS, message, "Check --model, or convert it again.")])
    return CheckResult([*rows, Row.with_findings(_WEIGHTS, _on_the_weights(weights))])


def prompt_text(gguf: GgufFile, bundle: Bundle, tokenizer: TrueTokenizer, message: str) -> str:
    """In the file's own template, and without a BOS that llama.cpp will add."""
    template = named_template(bundle.options.template) if bundle.options.template else gguf.keys.get(_TEMPLATE)
    if not isinstance(template, str):
        return message
    special = {key: token for key, token in tokenizer.codec.special_tokens_map.items() if isinstance(token, str)}
    text = render_template(template, [{"role": "user", "content": message}], special)
    return text.removeprefix(special.get("bos_token", "")) if _adds_bos(gguf, tokenizer) else text


def _adds_bos(gguf: GgufFile, tokenizer: TrueTokenizer) -> bool:
    """Where the file does not say, llama.cpp goes by the kind of tokenizer, and so does as the model's own."""
    stated = gguf.keys.get(_ADDS_BOS)
    return stated if isinstance(stated, bool) else bool(tokenizer.encode("", add_special=True))


def _on_the_tokens(gguf: GgufFile, bundle: Bundle, tokenizer: TrueTokenizer) -> Iterator[Finding]:
    text = prompt_text(gguf, bundle, tokenizer, DEFAULT_PROMPT)
    bos = [tokenizer.codec.bos_token_id] if _adds_bos(gguf, tokenizer) and tokenizer.codec.bos_token else []
    yield from all_that_fit(OtherIds(tokenizer, DEFAULT_PROMPT, [*bos, *tokenizer.encode(text)]))
    key = f"tokenizer.ggml.{_STOP_KEYS[0]}_token_id"
    stated = [gguf.keys.get(f"tokenizer.ggml.{name}_token_id") for name in _STOP_KEYS]
    if tokenizer.stop_ids and not any(isinstance(each, int) and each in tokenizer.stop_ids for each in stated):
        message = (
            f"{gguf.path.name} has `{key}` {str(stated[0])[:20]}, and the model stops at {list(tokenizer.stop_ids)}."
        )
        fix = f"Convert the model again, or run llama.cpp with `--override-kv {key}=int:{tokenizer.stop_ids[0]}`."
        yield Finding(message, "prompt", "stop-token", fix=fix)


def _on_the_weights(weights: StoredWeights) -> list[Finding]:
    """One for each map that holds for some of them. Many that no map explains are another checkpoint."""
    findings, told, in_no_order = list[Finding](), set[str](), list[str]()
    for name in (name for name in weights.differing if name not in told):
        for first in weights.in_the_file.differences(name.__eq__):
            alike = weights.in_the_file.like(first.damage) or [first]
            told.update(each.parameter for each in alike)
            in_no_order += [] if first.damage.map else [name]
            layer = weights.plain.layer_of(first.module)
            place = Finding("", layer=layer, layers=None if layer is None else (layer, layer))
            findings += [each.at(place) for each in catalogue().explain(ReadWeights(weights.plain, alike)).fitting]
        if len(in_no_order) == policy.MANY_WEIGHTS:
            observation = f"{len(weights.differing)} weights differ, among them {some_of(in_no_order)}."
            return [each.at(Finding("")) for each in catalogue().explain(ManyWeights(observation, {})).fitting]
    return findings


def check_loss(weights: StoredWeights, ids: Sequence[int], max_kl: float) -> CheckResult:
    """With no runtime in it: PyTorch with the file's weights, against PyTorch with the checkpoint's."""
    if not weights.changed:
        return CheckResult([Row(_LOSS, "passed")])
    right, rounded = (FreeRun(each).logits(ids[:_LOSS_TOKENS]) for each in (weights.plain, weights.reference))
    kl = float(kl_divergence(right, rounded).mean())
    cost = f"The rounding of the file's weights costs a mean KL of {kl:.3g} on these tokens"
    note = Finding("PyTorch was given the file's own weights, so the other figures are the runtime's alone.")
    if kl <= max_kl:
        return CheckResult([Row(_LOSS, "passed")], [Finding(f"{cost}. {note.message}", values={"weights_kl": kl})])
    fix = "Quantize it with more bits: `llama-quantize` has Q5_K_M, Q6_K and Q8_0, and `--imatrix`."
    message = f"No fault was found. {cost}, over the limit of {max_kl:g}."
    finding = Finding(message, "quantization", fix=fix, values={"weights_kl": kl})
    return CheckResult([Row.with_findings(_LOSS, [finding])], [note])
