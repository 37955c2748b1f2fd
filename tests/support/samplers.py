"""Ways for an app to choose its next token. Each takes the logits and all ids so far."""

from collections import Counter

import numpy as np


def ordinary(seed, temperature=1.0, top_k=None, top_p=1.0, penalty=1.0, for_each_occurrence=False):
    random = np.random.default_rng(seed)

    def choose(logits, ids):
        scores = logits.astype(np.float64)
        for token, times in Counter(ids).items():
            factor = penalty ** (times if for_each_occurrence else 1)
            scores[token] = scores[token] / factor if scores[token] > 0 else scores[token] * factor
        if not temperature:
            return scores.argmax()
        best = np.argsort(-scores)[:top_k]
        chances = np.exp((scores[best] - scores[best[0]]) / temperature)
        kept = np.cumsum(chances) - chances < top_p * chances.sum()
        return random.choice(best[kept], p=chances[kept] / chances[kept].sum())

    return choose


def usual_settings(seed):
    random = np.random.default_rng(seed)
    return {
        "temperature": float(random.choice([0, 0.3, 0.6, 0.8, 1.0, 1.2, 1.2])),
        "top_k": [None, None, 5, 40, 100][random.integers(5)],
        "top_p": float(random.choice([1, 1, 0.95, 0.9, 0.7])),
        "penalty": float(random.choice([1, 1, 1.05, 1.1, 1.18, 1.3])),
    }


def reading_as(dtype, encode=lambda logits: logits):
    def choose(logits, _):
        with np.errstate(invalid="ignore"):
            return np.nanargmax(encode(logits).view(dtype)[: len(logits)])

    return choose


def wrong(seed, encode=lambda logits: logits, misread="uint16"):
    """By name: the sampler, and the mistake that it should be found to make."""
    hot = ordinary(seed, 0.8)
    return {
        "minimum": (lambda logits, _: logits.argmin(), "minimum"),
        "8 bits": (lambda logits, _: logits.argmax() % 256, "id-cut"),
        "8 bits, sampled": (lambda logits, ids: hot(logits, ids) % 256, "id-cut"),
        "8 bits with a sign": (lambda logits, _: logits.argmax().astype(np.int8), "id-cut"),
        "wrong type": (reading_as(misread, encode), "type"),
        "stride": (lambda logits, _: logits[::2].argmax(), "stride"),
        "temperature 50": (ordinary(seed, 50), "temperature"),
        "temperature 3": (ordinary(seed, 3), "temperature"),
        "penalty for each occurrence": (ordinary(seed, 0, penalty=1.3, for_each_occurrence=True), "penalty"),
    }
