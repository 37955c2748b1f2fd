"""Drafts that are checked as a tree: each row sees only its own branch, and siblings share a position."""

from dataclasses import dataclass, replace

import numpy as np

from context_bins.contract.tensors import Array
from parity import policy
from parity.history.fed import StepInputs
from parity.history.lineage import ROOT
from parity.history.padding import spans_between_pads

_HALF_A_TREE = "Only one of the mask and the positions shows a tree of drafts, and either may be the wrong one."


@dataclass(frozen=True)
class Tree:
    rows: range
    branches: tuple[int, ...]  # see `Link`
    doubt: str | None = None


def find_tree(now: StepInputs) -> Tree | None:
    """By the mask. Pad rows are free to look like roots, so without the positions' word it takes a real fork."""
    trees = [Tree(rows, _branches(now, rows)) for rows in spans_between_pads(now.ids, now.width)]
    trees = [tree for tree in trees if tree.branches]
    for tree in trees:
        if now.rope_rows is None or _positions_agree(now.rope_rows[tree.rows], tree.branches):
            return tree
    for tree in trees:
        if any(branch not in (ROOT, row - 1) for row, branch in enumerate(tree.branches)):
            return replace(tree, doubt=_HALF_A_TREE)
    return None


def as_a_chain(now: StepInputs, rows: range) -> Tree:
    """Rows that the mask does not show as a tree. Their positions may: some repeat, and not because they are stuck."""
    same = np.eye(len(rows), dtype=bool) if now.rope_rows is None else _same_position(now.rope_rows[rows])
    positions_fork = same.sum() > len(rows) and not same.all()
    return Tree(rows, (), _HALF_A_TREE if positions_fork else None)


def _branches(now: StepInputs, rows: range) -> tuple[int, ...]:
    """Each row's parent by the mask. Empty unless the rows form a tree, and not just a chain, on a common past."""
    if now.opened is None or not now.opened[rows][:, : -now.width].any(axis=1).all():
        return ()
    among_all = now.opened[rows][:, -now.width :]
    opened = among_all[:, rows]
    if among_all.sum() != opened.sum():
        return ()
    branches = []
    for row, seen in enumerate(opened):
        parent = int(np.flatnonzero(seen[:row]).max(initial=ROOT))
        wanted = np.zeros_like(seen) if parent == ROOT else opened[parent].copy()
        wanted[row] = True
        if not np.array_equal(seen, wanted):
            return ()
        branches.append(parent)
    return () if branches == list(range(ROOT, len(rows) - 1)) else tuple(branches)


def _same_position(rope_rows: Array) -> Array:
    """[rows, rows]"""
    return np.asarray(np.isclose(rope_rows[:, None], rope_rows[None], atol=policy.SAME_ROPE_ROW).all(axis=-1))


def _positions_agree(rope_rows: Array, branches: tuple[int, ...]) -> bool:
    levels: list[int] = []
    for branch in branches:
        levels.append(0 if branch == ROOT else levels[branch] + 1)
    return np.array_equal(_same_position(rope_rows), np.equal.outer(levels, levels))
