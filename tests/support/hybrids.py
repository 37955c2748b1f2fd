"""Tiny models with recurrent layers, and somebody's app for them that shares no code with the product."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx

from tests.support.every_type import make_tiny
from tests.support.host import Part
from tests.support.models import make_tokenizer

_MIXED = ["linear_attention", "linear_attention", "full_attention", "linear_attention"]
HYBRIDS = {
    "qwen3_5_text": {"layer_types": _MIXED},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "granitemoehybrid": {"layer_types": _MIXED, "num_local_experts": 0, "position_embedding_type": "nope"},
}


def make_hybrid(model_type, folder, seed=0, slow_decay=True, **settings):
    """As they are drawn at first, most heads forget within one token, and a lost state would hardly show."""
    model = make_tiny(model_type, folder, seed, **HYBRIDS[model_type] | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log") and slow_decay:
            parameter.data[::2] -= 5
    model.save_pretrained(folder)
    make_tokenizer(ascii_only=True).save_pretrained(folder)
    return model


def _as_it_is(app, name, state):
    return state


@dataclass
class HybridApp:
    """With no habit given it is healthy. `carry` makes what is fed of each state's name and right value."""

    bundle: Path
    pads_left: bool = False
    pad_mask: str = "blocked"  # or "causal", or "first", where a pad row sees the first real one
    carry: object = _as_it_is
    clears: bool = True
    takes_states_back: bool = True
    calls: list = field(default_factory=list)

    def __post_init__(self):
        files = sorted(self.bundle.glob("*.onnx"))
        self.chains = {role: [Part(path) for path in files if role in path.name] for role in ("Prompt", "Token")}
        self.width, self.context = self.chains["Prompt"][0].inputs["attention_mask"].shape[2:]
        rope = json.loads((self.bundle / "config.json").read_text()).get("rope_parameters") or {}
        self.theta, self.steps, self.states = rope.get("rope_theta"), 0, {}
        self.start()

    def start(self):
        self.tokens, self.cache, self.snapshots = 0, {}, {0: {}}
        self.states = {} if self.clears else self.states

    def go_back(self, tokens):
        self.tokens = tokens
        self.states = dict(self.snapshots[tokens]) if self.takes_states_back else self.states

    def generate(self, prompt, count):
        for first in range(0, len(prompt), self.width):
            logits = self.step("Prompt", prompt[first : first + self.width])
        said = [int(logits.argmax())]
        while len(said) < count:
            said.append(int(self.step("Token", said[-1:]).argmax()))
        return said

    def step(self, role, ids):
        width = self.width if role == "Prompt" else 1
        rows = np.arange(len(ids)) + (width - len(ids) if self.pads_left else 0)
        stream, positions = np.zeros((2, width))
        stream[rows], positions[rows] = ids, self.tokens + np.arange(len(ids))
        left = {}
        for shard, part in enumerate(self.chains[role], 1):
            real = {name: self._input(part, name, stream, positions, rows) for name in part.inputs}
            fed = {name: part.encode(name, values, truncate=False) for name, values in real.items()}
            given = dict(zip(part.outputs, part.session.run(None, fed), strict=True))
            self.calls.append((self.steps, shard, fed, given))
            for name, native in given.items():
                values, taker = part.decode(name, native), name.replace("_out", "_in")
                if "_state_" in name:
                    left[taker] = values
                elif name.startswith("past_"):
                    self._store(taker, values, rows)
            stream = part.decode(part.exit, given[part.exit])
        self.states = self.states | left
        self.tokens, self.steps = self.tokens + len(ids), self.steps + 1
        self.snapshots[self.tokens] = self.states
        return stream[0, rows[-1]]

    def state(self, name):
        return self.states[name]

    def _input(self, part, name, stream, positions, rows):
        shape = part.inputs[name].shape
        if "_state_" in name:
            return self.carry(self, name, self.state(name)) if name in self.states else np.zeros(shape)
        if name.startswith("past_"):
            slots = self.cache.get(name, np.zeros((self.context, shape[0], 1, shape[2 if "key" in name else 3])))
            return np.moveaxis(slots[: self.context - len(positions)], 0, 3 if "key" in name else 2)
        if name.startswith("position_ids"):
            angles = positions[:, None] * self.theta ** -(np.arange(shape[3]) / shape[3])
            return np.cos(angles) if name.endswith("cos") else np.sin(angles)
        return self._mask(len(positions), rows) if name == "attention_mask" else stream

    def _mask(self, width, rows):
        is_real = np.isin(np.arange(width), rows)
        own = np.tri(width, dtype=bool)
        if self.pad_mask != "causal":
            own &= is_real & is_real[:, None]
            own[~is_real, rows[0]] = self.pad_mask == "first"
        elif self.pads_left:
            own = own & is_real | np.eye(width, dtype=bool)
        past = np.tile(np.arange(self.context - width) < self.tokens, (width, 1))
        return np.where(np.hstack((past, own)), 0, -1000.0)

    def _store(self, name, values, rows):
        new = np.moveaxis(values, 3 if "key" in name else 2, 0)[rows]
        slots = self.cache.setdefault(name, np.zeros((self.context, *new.shape[1:])))
        slots[self.tokens : self.tokens + len(rows)] = new

    def write(self, folder, without="$^"):
        """A dump that lacks the tensors which match."""
        for step, shard, *sides in self.calls:
            for side, tensors in zip(("in", "out"), sides, strict=True):
                place = folder / f"step_{step:04}" / f"shard_{shard}" / side
                place.mkdir(parents=True)
                for name in (name for name in tensors if not re.search(without, name)):
                    tensors[name].tofile(place / f"{name}.raw")
        return folder


# --- What hosts do to a state ---


def in_fp16(app, name, state):
    return state.astype(np.float16)


def dropped(kind=""):
    return lambda app, name, state: state * (kind not in name)


def dropped_when_decoding(app, name, state):
    return state * (app.tokens % app.width == 0)


def never_updated(app, name, state):
    return app.snapshots[min(at for at in app.snapshots if at)][name]


def swapped(first, second):
    others = {f"_{first}_": f"_{second}_", f"_{second}_": f"_{first}_"}
    return lambda app, name, state: app.state(re.sub(r"_\d+_", lambda found: others.get(found[0], found[0]), name))


def rolled(shift):
    return lambda app, name, state: np.roll(state, shift, axis=-1) if name.startswith("conv") else state


# --- What exporters do ---


def heeds_no_padding(model):
    """Every row counts as real."""
    adds = [node for node in model.graph.node if node.name.endswith("/conv/Add_0") and "scalar(1)" in node.input]
    nodes = [node for node in adds if "/Slice" in node.input[0]]  # of the mask. The SiLU adds 1 too
    for node in nodes:
        node.op_type = "Max"
    return bool(nodes)


def convolves_a_column_early(model):
    for node in (node for node in model.graph.node if node.op_type == "Conv"):
        [taking] = [each for each in model.graph.node if node.input[0] in each.output]
        for at, number in ((1, 0), (2, -1)):
            taking.input[at] = f"{node.name}/end_{at}"
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([number]), taking.input[at]))
    return True


# --- Whole apps: each writes a dump of a bundle for a prompt ---


def _app(story=lambda app, prompt: app.generate(prompt, 4), without="$^", **habits):
    def dump(bundle, prompt, folder):
        app = HybridApp(bundle, **habits)
        story(app, prompt)
        return app.write(folder, without)

    return dump


def _two_conversations(app, prompt):
    app.generate(prompt, 2)
    app.start()
    app.generate(prompt[::-1], 2)


def _answers_again(app, prompt):
    """It goes back to the end of the first chunk, for another question."""
    app.generate(prompt, 2)
    app.go_back(app.width)
    app.generate(prompt[:-6:-1], 2)


HEALTHY_APPS = {
    "plain": _app(),
    "pads left": _app(pads_left=True),
    "pads see the first row": _app(pad_mask="first"),
    "keeps states in fp16": _app(carry=in_fp16),
    "two conversations": _app(_two_conversations),
    "restores a copy": _app(_answers_again),
    "dumps no state inputs": _app(without=r"_state_\d+_in"),
    "dumps no states": _app(without="_state_"),
}
# With the cause, and the first wrong step for a prompt of two chunks and a part.
HOST_FAULTS = {
    "dropped": (_app(carry=dropped()), "state-dropped", 1),
    "scans dropped": (_app(carry=dropped("recurrent")), "state-dropped", 1),
    "convolutions dropped": (_app(carry=dropped("conv")), "state-dropped", 1),
    "dropped for decoding": (_app(carry=dropped_when_decoding), "state-dropped", 3),
    "dropped, unseen": (_app(carry=dropped(), without=r"_state_\d+_in"), "state-dropped", 1),
    "never updated": (_app(carry=never_updated), "state-stale", 2),
    "not cleared": (_app(_two_conversations, clears=False), "state-stale", 4),
    "not taken back": (_app(_answers_again, takes_states_back=False), "state-stale", 4),
    "layers swapped": (_app(carry=swapped(0, 1)), "state-order", 1),
    "shards swapped": (_app(carry=swapped(1, 3)), "state-order", 1),
    "causal mask on pads": (_app(pad_mask="causal"), "state-padding", 2),
    "left pads see themselves": (_app(pad_mask="causal", pads_left=True), "state-padding", 2),
    "window moved on": (_app(carry=rolled(-1)), "conv-window", 1),
    "window moved back": (_app(carry=rolled(1)), "conv-window", 1),
}
