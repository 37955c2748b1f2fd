"""Somebody's app: a host loop that shares no code with the product, under any convention, writing a dump."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnx import numpy_helper

DTYPES = {
    "bool": np.bool_,
    "float": np.float32,
    "float16": np.float16,
    "int32": np.int32,
    "uint8": np.uint8,
    "uint16": np.uint16,
}


def edge_encodings(model):
    values, found = {t.name: t for t in model.graph.initializer}, {}
    for node in model.graph.node:
        if node.op_type.endswith("uantizeLinear") and len(node.input) == 3:
            name = node.output[0] if node.op_type == "QuantizeLinear" else node.input[0]
            if name not in values:
                found[name] = tuple(numpy_helper.to_array(values[each]).item(0) for each in node.input[1:])
    return found


class Part:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        self.session = onnxruntime.InferenceSession(path, options)
        self.inputs = {value.name: value for value in self.session.get_inputs()}
        self.outputs = [value.name for value in self.session.get_outputs()]
        self.encodings = edge_encodings(onnx.load(path, load_external_data=False))
        [self.entry] = [
            name
            for name in self.inputs
            if not re.match(r"past_|attention_mask|position_ids|\w+_state_|deepstack|visual", name)
        ]
        [self.exit] = [name for name in self.outputs if not re.match(r"past_|\w+_state_", name)]
        self.width, self.context = (
            self.inputs["attention_mask"].shape[2:] if "attention_mask" in self.inputs else (1, 0)
        )

    def encode(self, name, real, truncate):
        dtype, shape = DTYPES[self.inputs[name].type[7:-1]], self.inputs[name].shape
        if name in self.encodings:
            scale, zero = self.encodings[name]
            codes = np.asarray(real, np.float64) / scale + zero
            real = (np.floor(codes) if truncate else np.rint(codes)).clip(0, np.iinfo(dtype).max)
        return np.ascontiguousarray(real, dtype).reshape(shape)

    def decode(self, name, native):
        scale, zero = self.encodings.get(name, (1, 0))
        return (native.astype(np.float32) - zero) * np.float32(scale)


@lru_cache(maxsize=32)
def load_part(path, _changed):
    return Part(path)


@lru_cache
def model_rotary(checkpoint):
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    with torch.device("meta"):
        rotary = type(transformers.AutoModelForCausalLM.from_config(config).base_model.rotary_emb)
    return rotary(config)


def model_frequencies(checkpoint):
    return model_rotary(checkpoint).inv_freq.numpy().astype(np.float64)


def cache_key(name):
    kind, layer, head = re.match(r"past_(key|value)_(\d+)(?:_h(\d+))?", name).groups()
    return kind, int(layer), int(head or 0)


def nothing(_):
    pass


@dataclass
class App:
    """The hooks get the call as it is being put together, and are where a fault goes in."""

    bundle: object
    checkpoint: object
    pad_left: bool = False
    cache_right: bool = False
    blocked: float = -100.0
    junk: bool = False
    truncate: bool = False
    offset: int = 0
    pad_id: int = 0
    pads_count: bool = False  # pad rows get positions and mask rows as if they were tokens
    sample_seed: int | None = None
    on_positions: Callable = nothing  # call.positions, call.frequencies
    on_real: Callable = nothing  # call.entry, call.mask, call.cos, call.sin, call.past[kind, layer, head]
    on_native: Callable = nothing  # call.native[name]
    on_fed: Callable = nothing  # the same, but after the inputs have gone into the dump
    on_logits: Callable = nothing  # call.row
    choose: Callable | None = None  # the next id, from the logits and all ids so far
    order: Callable = list  # of the shards
    calls: list = field(default_factory=list)

    def parts(self, role):
        paths = sorted(self.bundle.glob(f"*{role}*.onnx"))
        return [load_part(path, path.stat().st_mtime_ns) for path in paths]

    def generate(self, prompt, count, resume=False, forced=None):
        prompts, tokens = self.parts("PromptProcessor"), self.parts("TokenGenerator")
        if not resume:
            self.cache, self.length, self.random = defaultdict(list), 0, np.random.default_rng(self.sample_seed or 0)
        width, ids = prompts[0].width, []
        first = (len(prompt) % width or width) if self.pad_left else width
        for chunk in np.split(np.array(prompt), range(first, len(prompt), width)):
            logits = self.step(prompts, chunk)
        for remaining in reversed(range(count)):
            noise = 0 if self.sample_seed is None else self.random.gumbel(size=len(logits))
            chosen = self.choose(logits, [*prompt, *ids]) if self.choose else (logits + noise).argmax()
            ids.append(forced[len(ids)] if forced else int(chosen))
            if remaining:
                logits = self.step(tokens, ids[-1:])
        return ids

    def step(self, parts, ids):
        width, count = parts[0].width, len(ids)
        left = self.pad_left or width == parts[0].context
        rows = np.arange(width - count, width) if left else np.arange(count)
        entry, sent = np.full(width, self.pad_id), None
        entry[rows] = ids
        index = self.calls[-1].step + 1 if self.calls else 0
        for shard, part in self.order(list(enumerate(parts, 1))):
            call = SimpleNamespace(
                app=self, step=index, shard=shard, part=part, rows=rows, start=self.length, entry=entry, sent=sent
            )
            self.call(call)
            sent = call.outputs[part.exit]
            entry = part.decode(part.exit, sent)[0]
        self.length += count
        call.row = rows[-1] if len(entry) > 1 else 0
        self.on_logits(call)
        return entry[call.row]

    def call(self, call):
        part = call.part
        call.slots = part.context - part.width
        call.filled = np.arange(call.start) + (call.slots - call.start if self.cache_right else 0)
        self.add_tables(call)
        self.add_mask(call)
        call.past = {cache_key(name): self.past(call, name) for name in part.inputs if name.startswith("past_")}
        self.on_real(call)
        real = {
            part.entry: call.entry,
            "attention_mask": call.mask,
            "position_ids_cos": call.cos,
            "position_ids_sin": call.sin,
        }
        for name in part.inputs.keys() - real.keys():
            rows = call.past[cache_key(name)]
            real[name] = rows.swapaxes(1, 2) if "key" in name else rows
        call.native = {name: part.encode(name, values, self.truncate) for name, values in real.items()}
        self.on_native(call)
        inputs = dict(call.native)
        self.on_fed(call)
        call.outputs = dict(zip(part.outputs, part.session.run(None, call.native), strict=True))
        for name in set(part.outputs) - {part.exit}:
            new = part.decode(name, call.outputs[name])[:, 0]
            self.cache[call.shard, *cache_key(name)].append(
                (new.swapaxes(1, 2) if "key" in name else new)[:, call.rows]
            )
        self.calls.append(
            SimpleNamespace(
                step=call.step, shard=call.shard, part=part, rows=call.rows, inputs=inputs, outputs=call.outputs
            )
        )

    def add_tables(self, call):
        running = np.arange(call.part.width) - call.rows[0] + call.start + self.offset
        call.positions = np.where(np.isin(np.arange(call.part.width), call.rows) | self.pads_count, running, 0)
        call.frequencies = model_frequencies(self.checkpoint)
        self.on_positions(call)
        angles = np.outer(call.positions, call.frequencies)
        amplitude = model_rotary(self.checkpoint).attention_scaling
        call.cos, call.sin = amplitude * np.cos(angles), amplitude * np.sin(angles)

    def add_mask(self, call):
        width = call.part.width
        rows = np.arange(call.rows[0], width) if self.pads_count else call.rows
        call.mask = np.full((width, call.part.context), self.blocked)
        for row in rows:
            call.mask[row, call.filled] = 0
            call.mask[row, call.slots + call.rows[0] : call.slots + row + 1] = 0

    def past(self, call, name):
        """[heads, slots, head size]"""
        shape = call.part.inputs[name].shape
        shape = (shape[0], call.slots, shape[2] if "key" in name else shape[3])
        past = self.random.normal(size=shape) if self.junk else np.zeros(shape)
        if call.start:
            past[:, call.filled] = np.concatenate(self.cache[call.shard, *cache_key(name)], axis=1)[:, : call.start]
        return past

    def write(self, folder, keep=lambda call, side, name: True, style="raw", digits=4):
        for call in self.calls:
            for side, tensors in (("in", call.inputs), ("out", call.outputs)):
                place = folder / f"step_{call.step:0{digits}}" / f"shard_{call.shard}" / side
                for name in (name for name in tensors if keep(call, side, name)):
                    place.mkdir(parents=True, exist_ok=True)
                    values = call.part.decode(name, tensors[name]) if style == "float" else tensors[name]
                    if style == "npy":
                        np.save(place / f"{name}.npy", values)
                    else:
                        values.tofile(place / f"{name}{'_native' if style == 'native' else ''}.raw")
        return folder

    def write_logits(self, folder, top=None):
        """What a runtime lets its app see: the ids of each step, and the logits of its last token."""
        folder.mkdir(parents=True)
        for call in self.calls:
            if call.part.entry == "input_ids":
                call.inputs["input_ids"][0, call.rows].tofile(folder / f"{call.step}.ids")
            if call.part.exit == "logits":
                rows = call.part.decode("logits", call.outputs["logits"])[0]
                logits = rows[call.rows[-1] if len(rows) > 1 else 0]
                best = np.argsort(-logits)[:top].astype(np.int32) if top else slice(None)
                logits[best].tofile(folder / f"{call.step}.logits")
                if top:
                    best.tofile(folder / f"{call.step}.top")
        return folder

    def peaks(self, ids):
        """Calibration: a function from a file and one of its tensors to the largest value seen there."""
        self.generate(ids, 4)
        seen = defaultdict(float)
        for call in self.calls:
            for name, values in {**call.outputs, call.part.entry: call.inputs[call.part.entry]}.items():
                key = call.shard, cache_key(name) if name.startswith("past_") else name
                seen[key] = max(seen[key], float(np.abs(values).max()))

        def peak(path, name):
            shard = int(re.search(r"(?:Processor|Generator)_(\d+)", path.name)[1])
            return seen[shard, cache_key(name) if name.startswith("past_") else name]

        return peak
