"""Hosts that depart from the contract: first the faulty ones, then those that are only unusual."""

import numpy as np
import torch

from .host import CHUNK, CONTEXT, FULL, SLIDING, Host


class SkipsSlotAfterPrompt(Host):
    def prefill(self, prompt):
        steps = super().prefill(prompt)
        self.caches[FULL].tokens[self.past] = self.past
        self.past += 1
        return steps


class CountsPromptTwice(Host):
    def first_position(self):
        return self.past + self.prompt_length if self.decoding else self.past


class CountsChunksTwice(Host):
    def first_position(self):
        return self.past if self.decoding else 2 * self.past


class NoCausalMask(Host):
    def visible(self, kind, queries, keys):
        return np.ones((len(queries), len(keys)), bool)


class TriangleIgnoresCache(Host):
    def visible(self, kind, queries, keys):
        return keys <= (queries if self.decoding else queries - self.past)


class WindowOneTooWide(Host):
    def visible(self, kind, queries, keys):
        return super().visible(kind, queries, keys) | (queries - keys == self.config.sliding_window)


class ScalesSlidingRope(Host):
    def rope_parameters(self, kind):
        return super().rope_parameters(FULL) | {"rope_theta": super().rope_parameters(kind)["rope_theta"]}


class IgnoresRopeScaling(Host):
    def rope_parameters(self, kind):
        return {"rope_type": "default", "rope_theta": super().rope_parameters(kind)["rope_theta"]}


class IgnoresRopeParameters(Host):
    def rope_parameters(self, kind):
        return {"rope_type": "default", "rope_theta": 1e4}


class IgnoresYarnMscale(Host):
    def rope_parameters(self, kind):
        return {key: value for key, value in super().rope_parameters(kind).items() if not key.startswith("mscale")}


class RoundsFrequencies(Host):
    def frequencies(self, kind):
        frequencies, factor = super().frequencies(kind)
        return torch.from_numpy(frequencies).bfloat16().float().numpy(), factor


class LosesRowsOfOneHead(Host):
    def store(self, kind, outputs, rows):
        super().store(kind, outputs, rows)
        cache = self.caches[kind]
        for name in cache.buffers:
            cache.by_slot(name)[:4, 1] = 0


class PaddingEvictsWindow(Host):
    def store(self, kind, outputs, rows):
        super().store(kind, outputs, rows)
        if kind == SLIDING and not self.decoding:
            for row in range(len(rows), CHUNK):
                self.copy_row(kind, outputs, row, self.slot(kind, self.past + row))


class FillsDirtyCacheBackwards(Host):
    def prefill(self, prompt):
        random = np.random.default_rng(0)
        for buffer in self.caches[FULL].buffers.values():
            buffer[:] = random.normal(size=buffer.shape)
        return super().prefill(prompt)

    def slot(self, kind, token):
        return CONTEXT - CHUNK - 1 - token


class PadsOnTheLeft(Host):
    def real_rows(self, count, width):
        return np.arange(width - count, width)


class FeedsTailSingly(Host):
    def chunks(self, prompt):
        *whole, tail = super().chunks(prompt)
        return whole + [[token] for token in tail]


class ReusesUnclearedCache(Host):
    """Served another request before, whose rows are masked but still there."""

    def prefill(self, prompt):
        earlier = Host(self.shards, self.config)
        earlier.prefill(prompt[::-1] * 2)
        self.caches[FULL].buffers = earlier.caches[FULL].buffers
        return super().prefill(prompt)
