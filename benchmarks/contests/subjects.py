"""A model through a quantizer, with an app that runs it and shares no code with the product."""

import contextlib
import subprocess
import sys
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from unittest import mock

import numpy as np
import transformers

from benchmarks.ids_and_logits import prompt_ids
from context_bins.model.checkpoint import find_checkpoint
from graph_split import export
from parity import dumps
from parity.compare.logits import twin
from parity.summary import assembly
from qnn_runner import OrtBackend, open_bundle
from tests.support import faults, recipes
from tests.support.exporters import by_genai
from tests.support.host import App
from tests.support.models import KINDS, REFERENCE_KINDS, VOCABULARY, make_checkpoint

REAL = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm": "HuggingFaceTB/SmolLM-135M-Instruct",
    "pythia-70m": "EleutherAI/pythia-70m",
    "pythia-160m": "EleutherAI/pythia-160m",
    "granite": "ibm-granite/granite-4.0-350m",
}
MODELS = [*REAL, *KINDS, *REFERENCE_KINDS.keys() - {"granite"}]
QUANTIZERS = ["w8a16", "w4a16", "genai", "aimet"]
CHUNK, CONTEXT, TOKENS = 24, 104, 32
DEEP_MASK = -10_000


@dataclass(frozen=True)
class Subject:
    files: faults.Subject
    quantizer: str
    is_real: bool

    @cached_property
    def bundle(self):
        shape = {"context": CONTEXT} if self.quantizer == "genai" else {}
        return open_bundle(self.files.bundle, model=self.files.checkpoint, verify=False, **shape)

    @cached_property
    def binaries(self):
        return recipes.without_source(self.bundle)

    @cached_property
    def in_transformers(self):
        return transformers.AutoModelForCausalLM.from_pretrained(self.files.checkpoint, dtype="float32")

    def prompt(self, seed):
        random = np.random.default_rng(seed)
        if not self.is_real:
            return random.integers(5, VOCABULARY, random.integers(4, 40)).tolist()
        return prompt_ids(self.files, seed, preamble=["", "Answer in a few plain sentences. "][random.integers(2)])

    def app(self, **habits):
        if self.quantizer == "genai":
            return GenaiApp(_genai_model(self.files.bundle), habits["sample_seed"])
        if (depth := self.bundle.graphs[0].mask.limits[0]) < DEEP_MASK:  # Pythia's scores outweigh any usual mask
            habits["blocked"] = depth
        folder = self.files.bundle.with_name(f"{self.files.bundle.name}-qdq")
        return App(folder if self.quantizer == "aimet" else self.files.bundle, self.files.checkpoint, **habits)


def subject_of(folder, model, quantizer):
    tiny, out = folder / model, folder / f"{model}-{quantizer}"
    checkpoint = find_checkpoint(REAL[model]).folder if model in REAL else tiny
    if not checkpoint.exists():
        make_checkpoint(tiny, model, seed=len(model))
    if not out.exists():
        _build(checkpoint, out, quantizer)
    return Subject(faults.Subject(out, checkpoint, ()), quantizer, model in REAL)


def _build(checkpoint, out, quantizer):
    if quantizer == "genai":
        by_genai(checkpoint, out, "int4")
    elif quantizer == "aimet":
        command = [sys.executable, "-m", "benchmarks.contests.with_aimet", checkpoint, out, CHUNK, CONTEXT]
        subprocess.run([*map(str, command)], check=True, capture_output=True)
    else:
        export(checkpoint, out, chunk=CHUNK, context=CONTEXT, precision=quantizer)


@cache
def _genai_model(folder):
    import onnxruntime_genai

    return onnxruntime_genai.Model(str(folder))


class GenaiApp:
    """onnxruntime-genai's own host loop."""

    def __init__(self, model, sample_seed):
        self._model, self._sample_seed, self._calls = model, sample_seed, []

    def generate(self, prompt, count):
        import onnxruntime_genai

        parameters = onnxruntime_genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=CONTEXT)
        generator, fed = onnxruntime_genai.Generator(self._model, parameters), prompt
        random = np.random.default_rng(self._sample_seed)
        for _ in range(count):
            generator.append_tokens(fed)
            logits = generator.get_logits()[0, -1].astype(np.float32)
            self._calls.append((fed, logits))
            fed = [int((logits + (0 if self._sample_seed is None else random.gumbel(size=len(logits)))).argmax())]

    def write_logits(self, folder: Path, top):
        folder.mkdir()
        for index, (ids, logits) in enumerate(self._calls):
            best = np.argsort(-logits)[:top].astype(np.int32) if top else slice(None)
            np.array(ids, np.int32).tofile(folder / f"{index}.ids")
            logits[best].tofile(folder / f"{index}.logits")
            if top:
                best.tofile(folder / f"{index}.top")
        return folder


@contextlib.contextmanager
def remembering():
    """What is the same in every run of one bundle is loaded once, and PyTorch's own answer is not generated."""
    reference, open_reference = [], dumps.open_reference

    def one_reference(*arguments):
        reference[:] = reference or [open_reference(*arguments)]
        return reference[0]

    with (
        OrtBackend() as backend,
        mock.patch.object(dumps, "open_reference", one_reference),
        mock.patch.object(assembly, "reference_ids", lambda *_: []),
        mock.patch.object(twin, "OrtBackend", lambda: contextlib.nullcontext(backend)),
    ):
        yield
