"""Damage of a known size to one output or one graph, and the KL as the tests' own host measures it."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from qnn_runner import OrtBackend
from qnn_runner.backends.protocol import Slice
from tests.support.graph_faults import set_value, value_of
from tests.support.host import App, load_part
from tests.support.models import true_logits


def moved(real, axis, share, random):
    """Each row along that axis is off by this share of the longest one's length."""
    direction = random.normal(size=real.shape)
    direction /= np.linalg.norm(direction, axis=axis, keepdims=True)
    return real + share * np.linalg.norm(real, axis=axis).max() * direction


def channel_axis(name):
    return -2 if "key" in name else -1


@dataclass
class Spoiler:
    """Spoils one output of one graph, in its first call or in all. Whatever comes after gets the spoiled values."""

    shard: int
    width: int
    context: int
    output: int  # its place, counted around
    share: float
    seed: int = 0
    once: bool = True
    hits: int = 0

    def spoil(self, shape, names, decode, encode):
        """Gives the name and new values of the output, if it is due."""
        if shape != (self.shard, self.width, self.context) or (self.once and self.hits):
            return {}
        name, self.hits = names[self.output % len(names)], self.hits + 1
        return {
            name: encode(name, moved(decode(name), channel_axis(name), self.share, np.random.default_rng(self.seed)))
        }


class SpoilingBackend(OrtBackend):
    def __init__(self, spoiler):
        super().__init__(1)
        self.spoiler = spoiler

    def run(self, calls):
        for call in calls:
            super().run([call])
            self._spoil(call)

    def _spoil(self, call):
        graph, specs = call.graph, {spec.name: spec for spec in call.graph.outputs}
        spoiled = self.spoiler.spoil(
            (graph.shard, graph.width, graph.context),
            [*specs],
            lambda name: specs[name].decode(self.read(Slice(call.buffers[name]))),
            lambda name, real: specs[name].encode(real),
        )
        for name, values in spoiled.items():
            self.write(Slice(call.buffers[name]), values)


@dataclass
class SpoilingApp(App):
    spoiler: Spoiler | None = None

    def parts(self, role):
        return [self._spoiling(shard, part) for shard, part in enumerate(super().parts(role), 1)]

    def _spoiling(self, shard, part):
        def encode(name, real, like):
            scale, zero = part.encodings.get(name, (None, 0))
            codes = np.rint(real / scale + zero).clip(0, np.iinfo(like.dtype).max) if scale else real
            return codes.astype(like.dtype)

        def run(_, inputs):
            outputs = dict(zip(part.outputs, part.session.run(None, inputs), strict=True))
            outputs |= self.spoiler.spoil(
                (shard, part.width, part.context),
                part.outputs,
                lambda name: part.decode(name, outputs[name]),
                lambda name, real: encode(name, real, outputs[name]),
            )
            return [*outputs.values()]

        own = {**vars(part), "encode": part.encode, "decode": part.decode, "session": SimpleNamespace(run=run)}
        return SimpleNamespace(**own)


def in_a_matrix(part_of_its_name, change):
    """An edit to the stored values of that matrix, be they floats or codes."""

    def edit(model):
        matrices = [each for each in model.graph.initializer if part_of_its_name in each.name and len(each.dims) == 2]
        for tensor in matrices:
            set_value(tensor, change(value_of(tensor)))
        return bool(matrices)

    return edit


def reversed_rows(values):
    return values[::-1].copy()


def effect_on_outputs(app, damaged_file):
    """How far that file's outputs are from the healthy one's, for the calls that the app has made of the latter."""
    healthy_file = app.bundle / damaged_file.name
    healthy, damaged = (load_part(path, path.stat().st_mtime_ns) for path in (healthy_file, damaged_file))
    largest = 0
    for call in (call for call in app.calls if call.part is healthy):
        for name, native in zip(damaged.outputs, damaged.session.run(None, call.inputs), strict=True):
            old, new = (
                np.moveaxis(healthy.decode(name, each), channel_axis(name), -1) for each in (call.outputs[name], native)
            )
            rows = call.rows if old.shape[-2] > 1 else [0]
            old, new = old[..., rows, :], new[..., rows, :]
            largest = max(largest, np.linalg.norm(new - old, axis=-1).max() / np.linalg.norm(old, axis=-1).max())
    return largest


def host_kl(bundle, checkpoint, ids, prompt=12, rope_of=None):
    """Of the bundle from unmodified transformers, over a prompt and given tokens after it."""
    app = App(bundle, rope_of or checkpoint)
    app.generate(ids[:prompt], len(ids) - prompt + 1, forced=[*ids[prompt:], 0])
    calls = [call for call in app.calls if call.part.exit == "logits"]
    logits = np.concatenate([call.part.decode("logits", call.outputs["logits"])[0, call.rows] for call in calls])
    right, seen = (_log_softmax(each) for each in (true_logits(checkpoint, ids), logits))
    return float((np.exp(right) * (right - seen)).sum(axis=1).mean())


def _log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
