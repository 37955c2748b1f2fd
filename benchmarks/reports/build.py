"""Turn a case into a checkpoint, a bundle and a dump, and measure what it does to the logits."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from graph_split import export

from . import dumps, models
from .cases import Case
from .graphs import Shards
from .host import CHUNK, CONTEXT, Host, Step

SHARDS = 3
PROMPT = "The river ran north "  # with BOS, two chunks and five tokens
NEW_TOKENS = {"tensors": 11, "logits": 32}
TEMPERATURE = 0.8
# A fault must move the logits by more than this KL, and a twin by less. Rounding to float32 gives about 1e-12,
# but in a quantized graph it can flip a code of the 8-bit cache.
SMALLEST_EFFECT = {"float": 1e-10, "w8a16": 1e-3, "w4a16": 1e-3}


@dataclass(frozen=True)
class BuiltCase:
    checkpoint: Path
    bundle: Path
    dump: Path
    kl: float  # from transformers
    effect: float  # KL from the plain export behind the plain host, which leaves out the loss of quantization


def build(case: Case, root: Path) -> BuiltCase:
    """Checkpoints and plain exports under `root` are shared between cases."""
    model = models.make_model(case.family)
    checkpoint = root / "checkpoints" / case.family
    if not checkpoint.exists():
        models.save(model, checkpoint)
    plain = root / "exports" / f"{case.family}-{case.precision}"
    if not plain.exists():
        _export(checkpoint, plain, case.precision)

    folder = root / "cases" / case.name
    bundle = _make_bundle(case, plain, folder)
    prompt = [models.BOS, *models.make_tokenizer().encode(PROMPT, add_special_tokens=False)]
    steps = _generate(case.host(Shards(bundle), model.config), prompt, NEW_TOKENS[case.evidence])
    write = dumps.write_logits if case.evidence == "logits" else dumps.write_tensors
    write(steps, folder / "dump")

    logits = np.stack([step.logits for step in steps])
    plain_host = Host(Shards(plain), model.config)
    plain_logits = np.stack([plain_host.step(step.ids).logits for step in steps])
    reference = _reference_logits(model, steps)
    built = BuiltCase(checkpoint, bundle, folder / "dump", _kl(reference, logits), _kl(plain_logits, logits))
    _validate(case, built, plain_kl=_kl(reference, plain_logits))
    return built


def _export(checkpoint: Path, bundle: Path, precision: str) -> None:
    bundle.parent.mkdir(parents=True, exist_ok=True)
    export(checkpoint, bundle, shards=SHARDS, chunk=CHUNK, context=CONTEXT, precision=precision)


def _make_bundle(case: Case, plain: Path, folder: Path) -> Path:
    bundle = folder / "bundle"
    if case.checkpoint_edit:
        edited = models.make_model(case.family)
        with torch.no_grad():
            case.checkpoint_edit(edited)
        source = models.save(edited, folder / "checkpoint")
        _export(source, bundle, case.precision)
        # A faulty converter leaves the checkpoint and its config as they were: only the graphs show the mistake.
        models.save(models.make_model(case.family), source)
        shutil.copy(source / "config.json", bundle)
    elif case.graph_edit:
        shutil.copytree(plain, bundle)
        case.graph_edit(bundle)
    else:
        return plain
    return bundle


def _generate(host: Host, prompt: list[int], count: int) -> list[Step]:
    """Sample, since a random model repeats one token if it is greedy. Special tokens are never chosen."""
    random = np.random.default_rng(0)
    first_ordinary = len(models.SPECIAL_TOKENS)
    steps = host.prefill(prompt)
    for _ in range(count):
        scores = steps[-1].logits[first_ordinary:] / TEMPERATURE
        token = first_ordinary + int(np.argmax(scores + random.gumbel(size=len(scores))))
        steps.append(host.step([token]))
    return steps


@torch.no_grad()
def _reference_logits(model: PreTrainedModel, steps: list[Step]) -> np.ndarray:
    ids = [token for step in steps for token in step.ids]
    last_of_each = np.cumsum([len(step.ids) for step in steps]) - 1
    return model(torch.tensor([ids])).logits[0].numpy()[last_of_each]


def _kl(expected: np.ndarray, actual: np.ndarray) -> float:
    """The mean over the steps, in nats."""
    log_p, log_q = (torch.from_numpy(logits).double().log_softmax(-1) for logits in (expected, actual))
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def _validate(case: Case, built: BuiltCase, plain_kl: float) -> None:
    smallest = SMALLEST_EFFECT[case.precision]
    if case.precision == "float" and plain_kl > smallest:
        raise RuntimeError(f"{case.name}: the plain host and export differ from transformers, by KL {plain_kl:.2g}.")
    if case.truth and (built.effect <= smallest or built.kl <= plain_kl):
        raise RuntimeError(f"{case.name}: the fault does too little: KL {built.kl:.2g}, and {plain_kl:.2g} without it.")
    if not case.truth and built.effect > smallest:
        raise RuntimeError(f"{case.name}: it should be healthy, but changes the logits by KL {built.effect:.2g}.")
