"""What the apps in `histories` do: answer, draft, rewind, evict and shift."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from tests.support.history_cache import Cache, turned
from tests.support.history_engine import Batch, Engine
from tests.support.history_faults import EVICTIONS, SHIFTS
from tests.support.host import cache_key, load_part, model_frequencies

BOS, FIRST_WORD = 1, 5
SHIFTED_ROWS = 20
CHAIN = (-1, 0, 1, 2, 3)  # each row's parent; row 0 is the token sampled last
TREES = ((-1, 0, 0, 1, 2), (-1, 0, 0, 1, 1, 2), (-1, 0, 0, 1, 2, 3, 4), (-1, 0, 0, 0, 1, 2, 4))


@dataclass(frozen=True)
class Drop:
    """A mark in a token path: here `count` rows left the cache, after the `first` that stay."""

    first: int
    count: int
    renumbered: bool


@dataclass(frozen=True)
class Step:
    calls: list  # one for each shard
    rows: np.ndarray  # those that are not padding
    paths: list  # for each of them, the tokens and drops that the app means to lead up to it, and its own token
    logits: np.ndarray  # [rows, vocabulary]


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def lineage(parents, row):
    """The rows from the root of a draft down to this one."""
    return [*lineage(parents, parents[row]), row] if row >= 0 else []


def load_parts(bundle, role):
    return [load_part(path, path.stat().st_mtime_ns) for path in sorted(bundle.glob(f"*{role}*.onnx"))]


def new_rows(step):
    """The keys and values that a step made, as the cache holds them."""
    found = {}
    for shard, call in enumerate(step.calls, 1):
        for name in call.outputs.keys() - {call.part.exit}:
            values = call.part.decode(name, call.outputs[name])[:, 0]
            found[shard, *cache_key(name)] = (values.swapaxes(1, 2) if "key" in name else values)[:, step.rows]
    return found


class Host:
    """A healthy app. A fault does its damage at one of the moments that `reach` names."""

    def __init__(self, bundle, checkpoint, conventions, random, fault=None):
        self.conventions, self.random, self.fault = conventions, random, fault
        self.prompt_parts = load_parts(bundle, "PromptProcessor")
        self.token_parts = load_parts(bundle, "TokenGenerator")
        last = self.prompt_parts[-1]
        self.width, self.prompt_slots = last.width, last.context - last.width
        if self.width < 8 or self.prompt_slots < 40:
            raise ValueError(f"{bundle} needs a chunk of at least 8, and at least 40 slots in its prompt graphs")
        self.vocabulary = next(value.shape[-1] for value in last.session.get_outputs() if value.name == last.exit)
        self.frequencies = model_frequencies(checkpoint)
        self.engine = Engine(self.frequencies, conventions)
        self.cache = Cache(self.token_parts, self.prompt_slots, conventions, random)
        self.steps = []
        self.doing = None
        self.text = ()  # the path of the cache's last row
        self.position = 0
        self.prompt_length = 0
        self.sampled = None  # not yet in the cache
        self.sampler_seed = 0

    def act(self, plan):
        episodes = {
            "loaded-cache": self.load_cache,
            "draft": lambda: self.speculate([CHAIN]),
            "tree-draft": lambda: self.speculate(TREES),
            "shared-prefix": self.share_prefix,
            "regenerate": self.regenerate,
            "abandoned-request": self.abandon_request,
            "shift": lambda: self.shift(first=0),
            "shift-keeping-first": lambda: self.shift(first=self.between(1, 4)),
            "eviction": lambda: self.evict(first=0),
            "eviction-keeping-first": lambda: self.evict(first=self.between(1, 4)),
        }
        opens_itself = plan and plan[0] in ("loaded-cache", "abandoned-request", *SHIFTS, *EVICTIONS)
        if not opens_itself:
            self.ask(self.words(self.between(6, 16)))
            self.decode(self.between(1, 3))
        for name in plan:
            self.doing = name
            episodes[name]()
        return self.steps

    def reach(self, moment, **details):
        if self.fault and self.fault.moment == moment and self.doing in self.fault.needs:
            self.fault.damage(self, SimpleNamespace(**details))

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def words(self, count):
        ids = self.random.integers(FIRST_WORD, self.vocabulary, count).tolist()
        return ids if self.text else [BOS, *ids[1:]]

    def batch(self, ids, parents):
        sees = np.zeros((len(ids), len(ids)), bool)
        for row in range(len(ids)):
            sees[row, lineage(parents, row)] = True
        return Batch(list(ids), self.position + sees.sum(axis=1) - 1, sees)

    def step(self, parts, batch, parents):
        calls, rows, logits = self.engine.run(parts, batch, self.cache)
        paths = [(*self.text, *(batch.ids[each] for each in lineage(parents, row))) for row in range(len(rows))]
        self.steps.append(Step(calls, rows, paths, logits))
        return self.steps[-1]

    def sample(self, logits, length):
        """The noise depends on the place in the text, so that drafts and plain decoding choose alike."""
        noise = np.random.default_rng([self.sampler_seed, length]).gumbel(size=len(logits))
        return int((logits + self.conventions.temperature * noise).argmax())

    def advance(self, step, row):
        self.position += len(step.paths[row]) - len(self.text)
        self.text = step.paths[row]
        self.sampled = self.sample(step.logits[row], len(self.text))

    def compute(self, parts, ids):
        """Runs consecutive tokens, and leaves storing their rows to the caller."""
        parents = range(-1, len(ids) - 1)
        step = self.step(parts, self.batch(ids, parents), parents)
        self.advance(step, -1)
        return new_rows(step)

    def feed(self, parts, ids):
        self.cache.make_room(len(ids), parts[0].context - parts[0].width)
        self.cache.store(self.compute(parts, ids))

    def chunks(self, ids):
        first = (len(ids) % self.width or self.width) if self.conventions.pad_left else self.width
        return [chunk.tolist() for chunk in np.split(np.array(ids), range(first, len(ids), self.width))]

    def ask(self, ids):
        self.sampler_seed = self.between(0, 2**31)
        for chunk in self.chunks(ids):
            self.feed(self.prompt_parts, chunk)
        self.prompt_length = len(self.text)

    def decode(self, count):
        for _ in range(count):
            self.feed(self.token_parts, [self.sampled])

    def rewind(self, length):
        before, position = self.cache.copy(), self.position
        self.cache.rewind(length)
        self.text, self.position = self.text[:length], length
        return {"before": before, "position": position}

    def load_cache(self):
        self.ask(self.words(self.between(6, 12)))
        self.steps.clear()  # that was an earlier run of the app
        self.reach("loaded")
        if pick(self.random, False, True, True):
            self.ask(self.words(self.between(2, 6)))
        self.decode(2)

    def share_prefix(self):
        length = self.between(3, min(self.prompt_length - 1, 12))
        self.reach("rewound", **self.rewind(length))
        self.ask(self.words(self.between(2, 8)))
        self.decode(self.between(1, 2))

    def regenerate(self):
        """The last token, of the prompt or of the answer so far, is run again for its logits."""
        length = pick(self.random, self.prompt_length, len(self.text))
        last = self.text[length - 1]
        self.reach("rewound", **self.rewind(length - 1))
        self.sampler_seed += 1
        self.feed(pick(self.random, self.prompt_parts, self.token_parts), [last])
        self.decode(self.between(1, 2))

    def abandon_request(self):
        self.rewind(0)
        for chunk in self.chunks(self.words(self.between(9, 22)))[: self.between(1, 3)]:
            self.feed(self.prompt_parts, chunk)
        self.reach("rewound", **self.rewind(0))
        self.ask(self.words(self.between(5, 14)))
        self.decode(self.between(1, 2))

    def speculate(self, shapes):
        self.check_draft(pick(self.random, *shapes), may_all_pass=False)
        rounds = 1
        for _ in range(self.between(0, 2)):
            if len(self.cache.live) + self.width + 8 <= self.prompt_slots:  # leaves room for what may follow
                self.check_draft(pick(self.random, *shapes), may_all_pass=True)
                rounds += 1
        self.decode(self.between(1 if rounds == 1 else 0, 2))

    def check_draft(self, parents, may_all_pass):
        self.cache.make_room(len(parents), self.prompt_slots)
        last_right = self.between(0, len(parents) - (1 if may_all_pass or parents != CHAIN else 2))
        batch = self.batch(self.draft(parents, lineage(parents, last_right)), parents)
        self.reach("drafted", batch=batch)
        step = self.step(self.prompt_parts, batch, parents)
        accepted = [0]
        for row in range(1, len(parents)):
            parent = accepted[-1]
            if parents[row] == parent and batch.ids[row] == self.sample(step.logits[parent], len(step.paths[parent])):
                accepted.append(row)
        slots = self.cache.store(new_rows(step))
        self.advance(step, accepted[-1])
        verdict = {"accepted": accepted, "slots": slots}
        self.reach("verified", **verdict)
        rejected = [slot for row, slot in enumerate(slots) if row not in accepted]
        self.cache.reject(rejected, scattered=parents != CHAIN)
        self.reach("rejected", rejected=rejected, **verdict)

    def draft(self, parents, right):
        """Stands in for a draft model: the rows in `right` hold what the model will choose, and the rest guesses."""
        ids = [self.sampled, *self.words(len(parents) - 1)]
        for depth, row in enumerate(right[1:], 1):
            _, _, logits = self.engine.run(self.prompt_parts, self.batch(ids, parents), self.cache)
            ids[row] = self.sample(logits[parents[row]], len(self.text) + depth)
        return ids

    def fill_cache(self):
        """A long turn of the conversation, whose answer runs into the end of the cache."""
        held = len(self.cache.live)
        ids = self.words(max(self.cache.capacity - held - self.between(1, 2), 1))
        last_chunk = len(self.chunks(ids)[-1])
        if held + len(ids) - last_chunk > self.prompt_slots:
            ids = ids[:-last_chunk]
        if ids and held < self.cache.capacity:
            self.ask(ids)
        self.decode(self.cache.capacity - len(self.cache.live))

    def evict(self, first):
        self.fill_cache()
        for _ in range(self.between(3, 5)):
            rows, before = self.compute(self.token_parts, [self.sampled]), self.cache.copy()
            self.cache.drop(first, 1)
            self.cache.store(rows)
            self.text += (Drop(first, 1, renumbered=False),)
            self.reach("evicted", before=before)

    def shift(self, first):
        self.fill_cache()
        before = self.cache.copy()
        self.cache.drop(first, SHIFTED_ROWS)
        unturned, slots = self.cache.copy(), self.cache.live[first:]
        for name in self.cache.names("key"):
            keys = self.cache.rows[name]
            keys[:, slots] = turned(keys[:, slots], -SHIFTED_ROWS * self.frequencies)
        self.position -= SHIFTED_ROWS
        self.text += (Drop(first, SHIFTED_ROWS, renumbered=True),)
        self.reach("shifted", before=before, unturned=unturned, slots=slots, count=SHIFTED_ROWS)
        self.decode(self.between(2, 3))
