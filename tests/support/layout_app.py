"""An app for bundles with native KV, tables or several cache groups. It shares no code with the product.

Unlike our scheduler, it keeps a sliding cache in order, and moves its rows along when it is full.
"""

import json
import re
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch
import transformers

from parity import check_dump
from tests.support.models import some_ids

CHUNK, CONTEXT = 8, 32
DTYPES = {"float": np.float32, "int32": np.int32, "int64": np.int64, "bool": bool}
CACHE = re.compile(r"(past|swa)_(?:nativekvcache__)?(key|value)_(\d+(?:_h\d+)?)_(in|out)")


class LayoutApp:
    """`fault` gets each call, and may change its `inputs`."""

    def __init__(self, bundle, checkpoint, fault=lambda call: None):
        self.fault, self.ids, self.cache, self.calls = fault, [], defaultdict(list), []
        self.parts = defaultdict(dict)  # by shard and width; None takes any
        for path in (path for path in bundle.rglob("*.onnx") if path.is_file()):
            session = onnxruntime.InferenceSession(path)
            width = _width(session)
            self.parts[int(re.search(r"(\d+)_of", path.name)[1])][width] = session
        config = transformers.AutoConfig.from_pretrained(checkpoint).get_text_config()
        self.window = getattr(config, "sliding_window", None)
        self.rotary = transformers.AutoModelForCausalLM.from_config(config).base_model.rotary_emb
        self.tables = _tables(bundle, config.vocab_size)

    def generate(self, prompt, count):
        for start in range(0, len(prompt), CHUNK):
            logits = self.step(prompt[start : start + CHUNK], CHUNK)
        for _ in range(count - 1):
            logits = self.step([int(logits.argmax())], min(width or 1 for width in self.parts[1]))

    def step(self, ids, width):
        made, index = {}, len(self.calls) // len(self.parts)
        for shard, by_width in sorted(self.parts.items()):
            session = by_width.get(width) or by_width[None]
            self.is_native = any(value.name == "cache_index" for value in session.get_inputs())
            inputs = {value.name: self.input(value, ids, width, made) for value in session.get_inputs()}
            call = SimpleNamespace(step=index, shard=shard, inputs=inputs)
            self.fault(call)
            call.outputs = dict(
                zip((value.name for value in session.get_outputs()), session.run(None, inputs), strict=True)
            )
            made |= call.outputs
            self.calls.append(call)
        for found in filter(None, map(CACHE.fullmatch, made)):
            rows = made[found[0]].swapaxes(2, 3) if found[2] == "key" else made[found[0]]
            self.cache[found[2], found[3]].append(rows[:, :, : len(ids)])
        self.ids += ids
        return made["logits"][0, len(ids) - 1]

    def input(self, value, ids, width, made):
        name, padded = value.name, np.pad(ids, (0, width - len(ids)))
        slides = name.startswith("swa_")
        slots = CONTEXT if self.is_native else min(self.window, CONTEXT - width) if slides else CONTEXT - width
        if name in made:
            real = made[name]
        elif name in self.tables:
            real = self.tables[name][padded] * (np.arange(width) < len(ids))[:, None]
            real = real.reshape(1, width, *value.shape[2:])
        elif CACHE.fullmatch(name):
            real = self.past(value, slots)
        elif name.endswith("attention_mask"):
            real = self.mask(len(ids), width, slots, self.window if slides else CONTEXT)
        elif name.endswith(("cos", "sin")):
            real = self.rope(width, slides)[name.endswith("sin")][None, :, :, : value.shape[-1]]
        else:
            real = {"input_ids": [padded], "cache_index": [len(self.ids)]}.get(name) or np.zeros(value.shape)
        return np.array(real, DTYPES[value.type[7:-1]], order="C")

    def past(self, value, slots):
        _, kind, which, _ = CACHE.fullmatch(value.name).groups()
        past = np.zeros((*value.shape[:2], slots, value.shape[2 if kind == "key" else 3]))
        if self.ids:
            rows = np.concatenate(self.cache[kind, which], axis=2)[:, :, -slots:]
            past[:, :, : rows.shape[2]] = rows
        return past.swapaxes(2, 3) if kind == "key" else past

    def mask(self, count, width, slots, window):
        start, never = len(self.ids), 2 * CONTEXT
        own = np.where(np.arange(width) < count, start + np.arange(width), never)
        held = np.arange(max(start - slots, 0), start)
        tokens = np.full(slots + (0 if self.is_native else width), never)  # of each column
        tokens[: len(held)], tokens[start if self.is_native else slots :][:width] = held, own
        age = start + np.arange(width)[:, None] - tokens
        return np.where((age >= 0) & (age < window), 0, -1000)[None, None]

    def rope(self, width, slides):
        kind = ["sliding_attention" if slides else "full_attention"] if self.window else []
        return [
            table.numpy() for table in self.rotary(torch.zeros(1), len(self.ids) + torch.arange(width)[None], *kind)
        ]

    def write(self, folder, cache_inputs=True):
        for call in self.calls:
            for side, tensors in (("in", call.inputs), ("out", call.outputs)):
                (place := folder / f"step_{call.step}/shard_{call.shard}/{side}").mkdir(parents=True)
                for name in (name for name in tensors if cache_inputs or not name.endswith("_in")):
                    tensors[name].tofile(place / f"{name.replace('/', '_')}.raw")
        return folder


def _width(session):
    [result] = [value for value in session.get_outputs() if len(value.shape) == 3]
    return result.shape[1] if isinstance(result.shape[1], int) else None


def _tables(bundle, vocabulary):
    if (bundle / "embedding_weights.raw").exists():
        return {"inputs_embeds": np.fromfile(bundle / "embedding_weights.raw", np.float32).reshape(vocabulary, -1)}
    if not (bundle / "genie_config.json").exists():
        return {}
    dialog, tables = json.loads((bundle / "genie_config.json").read_text())["dialog"], {}
    for name, section in (("inputs_embeds", dialog["embedding"]), ("per_layer_inputs", dialog["perlayer-embedding"])):
        codes = np.fromfile(bundle / section["lut-path"], np.uint16).reshape(vocabulary, -1).astype(np.float32)
        tables[name] = (codes + section["quant-param"]["offset"]) * np.float32(section["quant-param"]["scale"])
    return tables


def check_app(bundle, out, tensor=None, change=None, step=None, shard=None, cache_inputs=True):
    """The report on the app's dump, in which `change` is applied to one input from that step on."""

    def fault(call):
        if tensor in call.inputs and call.step >= step and shard in (None, call.shard):
            call.inputs[tensor] = np.ascontiguousarray(change(call.inputs[tensor]))

    app = LayoutApp(bundle.folder, bundle.checkpoint().folder, fault)
    app.generate(some_ids(13), 4)
    return check_dump(bundle, app.write(out, cache_inputs))


def place_of(report):
    first = report.findings[0]
    return first.origin, first.step, first.shard, first.tensor
