"""A conversation as a tree. Tokens are numbered in the order in which they were fed, and each has a parent.

Plain decoding, a second request, rejected drafts, tree masks and a sliding context then differ only in their links.
"""

from dataclasses import dataclass

import numpy as np

from context_bins.contract.tensors import Array
from parity.reference.batch import ROOT
from qnn_runner.feeds import Step

__all__ = ["ROOT", "Lineage", "Link", "Past"]


@dataclass(frozen=True)
class Link:
    """How a step's tokens join the earlier ones."""

    parent: int  # the token that they follow
    dropped: range = range(0)  # the depths of its ancestors that have left the cache
    shifts: bool = False  # the keys after those were turned back, and positions with them
    branches: tuple[int, ...] = ()  # of a tree of drafts: each row's parent among the rows, or ROOT for `parent`
    doubt: str | None = None  # why the host may have meant something else


@dataclass(frozen=True, eq=False)
class Past:
    """What the cache should hold for one step, the oldest first."""

    tokens: Array
    positions: Array  # that their keys should stand for now
    shift_counts: Array  # by how many positions each key has been turned since it was made


class Lineage:
    """Built by adding steps in order. Tokens that no step of the trace fed are taken to follow one another."""

    def __init__(self) -> None:
        self.links: dict[int, Link] = {}  # by step
        self.parents, self.depths, self.positions, self.held = np.empty((4, 0), int)  # each [tokens]
        self._run_starts: list[int] = []  # for each token, the first of the unbroken run that it ends
        self._token_links: list[Link] = []

    def __len__(self) -> int:
        return len(self.parents)

    @property
    def tip(self) -> int:
        """The token that was fed last."""
        return len(self) - 1

    def depth_after(self, token: int) -> int:
        return 0 if token == ROOT else int(self.depths[token]) + 1

    def following(self, token: int) -> Link:
        """With the cache as it was when that token was fed."""
        earlier = Link(ROOT) if token == ROOT else self._token_links[token]
        return Link(token, earlier.dropped, earlier.shifts)

    def count(self, link: Link) -> int:
        """Of the tokens in the cache."""
        return self.depth_after(link.parent) - len(link.dropped)

    def position(self, link: Link) -> int:
        """Of the first token that is fed."""
        return self.count(link) if link.shifts else self.depth_after(link.parent)

    def path(self, token: int) -> Array:
        """Its ancestors, and then itself."""
        runs = [np.empty(0, int)]
        while token != ROOT:
            runs.append(np.arange(self._run_starts[token], token + 1))
            token = int(self.parents[runs[-1][0]])
        return np.concatenate(runs[::-1])

    def past(self, link: Link) -> Past:
        tokens = np.delete(self.path(link.parent), link.dropped)
        positions = np.arange(len(tokens)) if link.shifts else self.depths[tokens]
        return Past(tokens, positions, positions - self.positions[tokens])

    def sight(self, step: Step, window: int | None) -> Array:
        """Which tokens each of the step's own should see: [its tokens, all tokens up to its last]."""
        past, own = self.past(self.links[step.index]), np.array(step.tokens)
        seen = np.zeros((len(own), step.tokens.stop), bool)
        seen[:, past.tokens] = True
        for row, token in enumerate(step.tokens):
            if self.parents[token] >= step.start:
                seen[row] = seen[self.parents[token] - step.start]
            seen[row, token] = True
        if window:
            positions = self.positions[: step.tokens.stop].copy()
            positions[past.tokens] = past.positions
            seen &= self.positions[own, None] - positions < window
        return seen

    def shifts_up_to(self, step: Step) -> int:
        """How often keys may have been turned, and so rounded again."""
        return len({link.dropped for index, link in self.links.items() if link.shifts and index <= step.index})

    def add_unseen(self, count: int) -> None:
        self._add(self.following(self.tip), range(ROOT, count - 1))

    def add(self, step: Step, link: Link) -> None:
        self.links[step.index] = link
        self._add(link, link.branches or range(ROOT, len(step.rows) - 1))

    def _add(self, link: Link, branches: range | tuple[int, ...]) -> None:
        start, parents, levels = len(self), list[int](), list[int]()
        for branch in branches:
            token = start + len(parents)
            parents.append(link.parent if branch == ROOT else start + branch)
            levels.append(0 if branch == ROOT else levels[branch] + 1)
            continues_a_run = token > 0 and parents[-1] == token - 1
            self._run_starts.append(self._run_starts[-1] if continues_a_run else token)
            self._token_links.append(link)
        below = np.array(levels, int)
        depth, position, count = self.depth_after(link.parent), self.position(link), self.count(link)
        self.parents = np.append(self.parents, np.array(parents, int))
        self.depths = np.append(self.depths, depth + below)
        self.positions = np.append(self.positions, position + below)
        self.held = np.append(self.held, count + below + 1)  # by the cache, once the token is in it
