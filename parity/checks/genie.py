"""What a Genie state says beyond its wrong rows: of the parts that ran, the tokens that were chosen, and the config."""

from dataclasses import dataclass, replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GenieConfig, find_genie_config, find_genie_configs
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.inspection import static_checks
from context_bins.model.logits import log_softmax
from context_bins.model.settings import model_settings
from context_bins.results.bundle_rows import genie_subject
from context_bins.results.table import Row, Subject
from parity import policy
from parity.causes.registry import all_that_fit, catalogue
from parity.causes.symptoms.genie import AddedBos, FewerLayers
from parity.checks.prompt import check_prompt, judging_tokenizer
from parity.checks.result import CheckResult
from parity.checks.sampling import CHOICES
from parity.checks.turns import check_turns
from parity.compare.outputs.local import LocalCheck
from parity.history.fed import starts_with_attention
from parity.history.saved_state import StateTrace
from parity.reference.batch import Tap, exit_tap
from parity.reference.forward import as_fed
from parity.reference.model import Reference
from parity.reference.patches import with_rope

_AFTER_THE_CACHE = "Check the last shard with `parity --shard` and no Genie, and the config's `sampler` and `n-vocab`."
_OR_THE_APP = f"{_AFTER_THE_CACHE} If your app sets a sampler of its own or forces tokens, say so with --forced-tokens."


def missing_shards(trace: StateTrace, bundle: Bundle, check: LocalCheck) -> Finding:
    """The layers after a missing shard are saved in its place, and are fed nothing."""
    graphs, held = bundle.pipelines[0].graphs, trace.state.layers
    starts = [graph.layers.start for graph in graphs if starts_with_attention(graph) and graph.layers.start < held]
    first = next(
        (layer for layer in starts if np.median(check.errors[Tap(layer, "value")].error) > policy.UNRELATED), held
    )
    lacking = range(first, first + graphs[-1].layers.stop - held)
    explanation = catalogue().explain(FewerLayers(lacking, {graph.shard: graph.layers for graph in graphs})).best
    if explanation is None:
        raise QnnRunnerError(
            f"{trace.state.path} has {held} layers and the bundle has {graphs[-1].layers.stop}, and no missing shard "
            "accounts for that. Give the bundle that Genie ran, and check `ctx-bins` in its config."
        )
    return explanation.at(Finding("", step=0, layer=first, layers=(first, first)))


def check_state_prompt(trace: StateTrace, bundle: Bundle, reference: Reference, message: str | None) -> CheckResult:
    """`message` is the user's, where the prompt's ids are meant to be the template's for it."""
    prompt, answer = trace.ids[: trace.prompt_length], trace.ids[trace.prompt_length :]
    genie, checkpoint = find_genie_config(bundle.folder), reference.checkpoint
    added = genie.settings.bos_id if genie else None
    candidates = [bos for bos in dict.fromkeys((added, model_settings(checkpoint.folder).bos_id)) if bos is not None]
    doubled = [each for bos in candidates for each in all_that_fit(AddedBos(prompt, bos))]
    placed = [replace(each, step=0, shard=1, tensor=trace.whole.graphs[0].entry.name) for each in doubled]
    rest = check_prompt(bundle, reference, prompt[1:] if doubled else prompt, answer, message)
    if trace.state.turns > 1 and (tokenizer := judging_tokenizer(bundle, checkpoint)):
        rest += check_turns(tokenizer, reference, trace.ids, trace.prompt_length)
    return CheckResult([Row.with_findings(Subject("tokens", "at the start"), placed)]) + rest


@dataclass(frozen=True)
class _Strays:
    """Chosen tokens that PyTorch's logits rule out, and the first of them."""

    count: int
    token: int
    id: int
    rank: int

    @property
    def evidence(self) -> str:
        return f"Token {self.token} is id {self.id}, which PyTorch ranks number {self.rank}."


def check_choices(trace: StateTrace, check: LocalCheck, ran_here: bool) -> Row:
    """An app may set another sampler than its config's, so what only that one rules out is no finding."""
    if not trace.state.generated:
        return Row.left_out(CHOICES, "not the choice of tokens, which a stop sequence took back")
    configs = find_genie_configs(trace.whole.folder).own
    reaches = [genie.reach for genie in (configs[:1] if ran_here else configs)]
    by_the_config = _strays(trace, check, max(reaches, key=lambda reach: reach or np.inf, default=None))
    certain = by_the_config if ran_here else _strays(trace, check, None)
    if certain:
        return Row.with_findings(
            CHOICES, [_on_strays(certain, trace, check, _AFTER_THE_CACHE if ran_here else _OR_THE_APP)]
        )
    if by_the_config:
        message = f"The config's sampler would not have chosen these tokens. {by_the_config.evidence}"
        return Row.blocked(CHOICES, message, _OR_THE_APP)
    return Row(CHOICES, "passed")


def check_greedy_choices(trace: StateTrace, check: LocalCheck) -> Row:
    strays = _strays(trace, check, reach=1)
    return Row.with_findings(CHOICES, [_on_strays(strays, trace, check, _AFTER_THE_CACHE)] if strays else [])


def _on_strays(strays: _Strays, trace: StateTrace, check: LocalCheck, fix: str) -> Finding:
    chosen, last_layer = len(trace.ids) - trace.prompt_length, check.view.graph.layers[-1]
    return Finding(
        f"The keys and values are right, but {strays.count} of the {chosen} chosen tokens are not ones that "
        "PyTorch's logits allow. The fault is in the last layer, the head or the sampler.",
        step=check.step_at(strays.token - 1).index,
        layers=(last_layer, last_layer),
        fix=fix,
        evidence=(strays.evidence,),
    )


def _strays(trace: StateTrace, check: LocalCheck, reach: int | None) -> _Strays | None:
    """For a sampler that keeps to the best `reach` tokens, or for any."""
    tap, rows = exit_tap(check.view.graph), slice(trace.prompt_length - 1, None)
    logits, chosen = check.expected[tap][rows, 0], np.array(trace.ids[trace.prompt_length :])
    own = logits[np.arange(len(chosen)), chosen]
    lowest = np.sort(logits, axis=1)[:, -min(reach, logits.shape[1])] if reach else _lowest_likely(logits)
    if (own >= lowest).all():
        return None
    noisy = as_fed(check.reference, check.batches, check.noise_patches())[tap][rows, 0]
    margin = policy.FACTOR * (np.abs(noisy - logits).max() + np.max(check.view.graph.exit.step(logits)))
    strays = np.flatnonzero(own < lowest - margin)
    if not strays.size:
        return None
    first = int(strays[0])
    rank = int((logits[first] > own[first]).sum()) + 1
    return _Strays(len(strays), trace.prompt_length + first, int(chosen[first]), rank)


def _lowest_likely(logits: Array) -> Array:
    """Below this, not even a hot sampler would go."""
    normalizers = (logits - log_softmax(logits))[:, 0]
    return np.asarray(normalizers - policy.WORST_SURPRISE * policy.ORDINARY_TEMPERATURES[-1])


def check_stop_ids(bundle: Bundle) -> CheckResult:
    """Of the configs. Right ones do not vouch for the rest of a config, and so give no row."""
    model, rows = model_settings(bundle.checkpoint().folder), []
    for genie in find_genie_configs(bundle.folder).own:
        if findings := [*static_checks.genie_stop_ids(genie, model)]:
            rows.append(Row.with_findings(genie_subject(genie), findings))
    return CheckResult(rows)


def check_configs(bundle: Bundle, check: LocalCheck) -> CheckResult:
    configs = find_genie_configs(bundle.folder)
    notes = CheckResult(notes=[*static_checks.config_notes(configs)])
    return sum((_check_config(genie, bundle, check) for genie in configs.own), notes)


def _check_config(genie: GenieConfig, bundle: Bundle, check: LocalCheck) -> CheckResult:
    """As `inspect` does, for a state with no wrong row. That state can show one thing: Genie had another RoPE."""
    findings = static_checks.genie_config(genie, bundle.graphs, check.reference.checkpoint.folder)
    of_rope = [each for each in findings if each.cause in ("rope-theta", "rope-scaling")]
    others, rope = [each for each in findings if each not in of_rope], genie.settings.rope
    if (
        rope
        and of_rope
        and check.passes
        and not check.granting(with_rope(check.reference, rope, bundle.context)).passes
    ):
        limit = f"not {genie.path.name}, whose RoPE is wrong"
        note = Finding(f"The state is right, so Genie ran with another config than {genie.path.name}.")
        return CheckResult(
            [Row.left_out(Subject("config", f"that Genie did not use, {genie.path.name}"), limit)], [*findings, note]
        )
    evidence = ("It does not show in so few tokens, and grows with the length of the text.",)
    of_rope = [replace(each, evidence=evidence) for each in of_rope]
    return CheckResult([Row.with_findings(genie_subject(genie), [*of_rope, *others])])
