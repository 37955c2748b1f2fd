"""What we are timed beside. Each has `prompt(ids)` and `decode(ids)`, which start from an empty cache."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import transformers


class Genai:
    """onnxruntime-genai, with the float32 CPU graph of its own model builder."""

    def __init__(self, checkpoint, folder, threads, context):
        import onnxruntime_genai as genai

        builder = ["-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
        places = ["-i", checkpoint, "-o", folder, "-c", folder / "scratch"]
        subprocess.run([sys.executable, *builder, *places], check=True, capture_output=True)
        config = genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self._model = genai.Model(config)
        parameters = genai.GeneratorParams(self._model)
        parameters.set_search_options(max_length=context, min_length=context)
        self._generator = genai.Generator(self._model, parameters)

    def prompt(self, ids):
        self._generator.rewind_to(0)
        self._generator.append_tokens(ids)
        self._generator.generate_next_token()

    def decode(self, ids):
        self.prompt(ids[:1])
        for _ in ids[1:]:
            self._generator.generate_next_token()


class Transformers:
    def __init__(self, checkpoint, threads):
        torch.set_num_threads(threads)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)

    def prompt(self, ids):
        self._generate(ids, 1)

    def decode(self, ids):
        self._generate(ids[:1], len(ids))

    def _generate(self, ids, count):
        self._model.generate(torch.tensor([ids]), max_new_tokens=count, min_new_tokens=count, do_sample=False)


class PlainRead:
    """Every weight read once for each token, and nothing computed: the limit that memory sets on decoding."""

    prompt = None

    def __init__(self, weights, threads):
        self._parts = [np.ones(weights // threads, np.int32) for _ in range(threads)]

    def decode(self, ids):
        with ThreadPoolExecutor(len(self._parts)) as pool:
            list(pool.map(lambda part: [part.max() for _ in ids], self._parts))
