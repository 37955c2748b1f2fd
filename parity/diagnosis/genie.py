"""What a Genie state says beyond its wrong rows: of the parts that ran, the tokens that were chosen, and the config."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from context_bins.bundles.bundle import Bundle
from context_bins.bundles.genie import GenieConfig
from context_bins.contract.tensors import Array
from context_bins.findings import Finding, QnnRunnerError
from context_bins.inspection import static_checks
from context_bins.model.settings import model_settings
from parity import policy
from parity.causes.registry import catalogue
from parity.causes.symptoms.genie import AddedBos, FewerLayers
from parity.compare.outputs.local import LocalCheck
from parity.diagnosis.prompt import all_that_fit
from parity.diagnosis.wrong_inputs import Explained
from parity.history.genie_state import StateTrace
from parity.measure import log_softmax
from parity.reference.batch import Tap, exit_tap
from parity.reference.forward import as_fed
from parity.reference.patches import with_rope

_AFTER_THE_CACHE = (
    "Check the last shard with `parity --shard`, and the config's `sampler` and `n-vocab`. If your app sets a sampler "
    "of its own or forces tokens, say so with --forced-tokens."
)


def missing_shards(trace: StateTrace, bundle: Bundle, check: LocalCheck) -> Finding:
    """The layers after a missing shard are saved in its place, and are fed nothing."""
    graphs, held = bundle.pipelines[0].graphs, trace.state.layers
    starts = [graph.layers.start for graph in graphs if graph.cache and graph.layers.start < held]
    first = next(
        (layer for layer in starts if np.median(check.errors[Tap(layer, "value")].error) > policy.UNRELATED), held
    )
    lacking = range(first, first + graphs[-1].layers.stop - held)
    explanation = catalogue().explain(FewerLayers(lacking, {graph.shard: graph.layers for graph in graphs})).best
    if explanation is None:
        raise QnnRunnerError(
            f"{trace.state.folder} has {held} layers and the bundle has {graphs[-1].layers.stop}, and no missing shard "
            "accounts for that. Give the bundle that Genie ran, and check `ctx-bins` in its config."
        )
    return explanation.at(Finding("", step=0, layer=first, layers=(first, first)))


def doubled_bos(trace: StateTrace, candidates: Sequence[int | None]) -> list[Finding]:
    """`candidates` are the config's BOS and the model's."""
    symptoms = [AddedBos(trace.ids[: trace.prompt_length], bos) for bos in dict.fromkeys(candidates) if bos is not None]
    entry = trace.whole.graphs[0].entry.name
    return [replace(each, step=0, shard=1, tensor=entry) for symptom in symptoms for each in all_that_fit(symptom)]


def stray_tokens(trace: StateTrace, check: LocalCheck, reach: int | None) -> Finding | None:
    """Chosen tokens that PyTorch's logits rule out, for a sampler that keeps to the best `reach`, or for any."""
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
    first, last_layer = int(strays[0]), check.view.graph.layers[-1]
    rank = int((logits[first] > own[first]).sum()) + 1
    return Finding(
        f"The keys and values are right, but {len(strays)} of the {len(chosen)} chosen tokens are not ones that "
        "PyTorch's logits allow. The fault is in the last layer, the head or the sampler.",
        step=check.step_at(trace.prompt_length - 1 + first).index,
        layers=(last_layer, last_layer),
        fix=_AFTER_THE_CACHE,
        evidence=(f"Token {trace.prompt_length + first} is id {chosen[first]}, which PyTorch ranks number {rank}.",),
    )


def _lowest_likely(logits: Array) -> Array:
    """Below this, not even a hot sampler would go."""
    normalizers = (logits - log_softmax(logits))[:, 0]
    return np.asarray(normalizers - policy.WORST_SURPRISE * policy.ORDINARY_TEMPERATURES[-1])


def wrong_settings(genie: GenieConfig, bundle: Bundle, check: LocalCheck) -> Explained:
    """Of a state with no wrong row. The config's wrong RoPE may be too faint to show, or not be what Genie used."""
    model, graph = model_settings(check.reference.checkpoint.folder), check.view.graph
    notes = [*static_checks.genie_sizes(genie, bundle.graphs, None), *static_checks.genie_stop_ids(genie, model)]
    pairs, rope = graph.cos.shape[-1] if graph.cos else 0, genie.settings.rope
    wrong = list(static_checks.rope_against_model(rope, genie.path.name, model, pairs, bundle.context))
    if not (rope and wrong and check.passes):
        return Explained([], notes)
    if check.granting(with_rope(check.reference, rope, bundle.context)).passes:
        evidence = ("It does not show in so few tokens, and grows with the length of the text.",)
        return Explained([replace(each, evidence=evidence) for each in wrong], notes)
    other = " The state is right, so Genie ran with another config."
    return Explained([], [*notes, *(replace(each, message=each.message + other) for each in wrong)])
