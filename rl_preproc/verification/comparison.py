"""Decide, row by row, whether our output is RLlib's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import tree
from gymnasium.spaces import Space

from rl_preproc.spaces import categories, leaves

# RLlib acts on one row and we on a batch, so float32 rounds differently.
ABSOLUTE = 1e-4
RELATIVE = 1e-5

Rows = Sequence[np.ndarray]
# How large an output gets, overall or for each number of a row. A sum that comes out near 0 rounds like its terms.
Scale = float | np.ndarray


def numbers(column: pa.Array | pa.ChunkedArray | Iterable[object]) -> list[np.ndarray]:
    """All numbers of each row, in one flat array a row, however the column nests them."""
    rows = column.to_pylist() if hasattr(column, "to_pylist") else column
    return [np.concatenate([np.ravel(part) for part in tree.flatten(row)]).astype(float) for row in rows]


def distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference in a row. It is infinite where the widths differ or a number is NaN."""
    if ours.shape != theirs.shape:
        return np.inf
    unequal = ours != theirs  # Masked logits may both be infinite.
    largest = np.abs(ours[unequal] - theirs[unequal]).max(initial=0)
    return np.inf if np.isnan(largest) else float(largest)


def wrong_rows(ours: Rows, theirs: Rows, scale: Scale = 0) -> list[int]:
    """The rows that differ by more than rounding."""
    pairs = enumerate(zip(ours, theirs, strict=True))
    return [row for row, (a, b) in pairs if a.shape != b.shape or not _close(a, b, scale).all()]


def tied_rows(ours: Rows, theirs: Rows, logits: Rows, action_space: Space, scale: Scale = 0) -> list[int]:
    """The rows whose actions differ only because rounding broke a tie the other way."""
    wrong = wrong_rows(ours, theirs, scale)
    return [row for row in wrong if _is_tie(ours[row], theirs[row], logits[row], action_space, scale)]


def _close(ours: np.ndarray, theirs: np.ndarray, scale: Scale) -> np.ndarray:
    return np.isclose(ours, theirs, RELATIVE, ABSOLUTE + RELATIVE * scale)


def _is_tie(ours: np.ndarray, theirs: np.ndarray, logits: np.ndarray, action_space: Space, scale: Scale) -> bool:
    """Whether two actions differ only in discrete parts, where one took the best logit and the other its equal."""
    if ours.shape != theirs.shape:
        return False
    close = _close(ours, theirs, scale)
    at = logit_at = 0
    for leaf in leaves(action_space, "action"):
        choices = categories(leaf.space)
        if choices is None:
            size = int(np.prod(leaf.space.shape))
            if not close[at : at + size].all():
                return False
            at, logit_at = at + size, logit_at + 2 * size
            continue
        for count in choices:
            taken = {ours[at], theirs[at]}
            if len(taken) > 1 and taken != _tied_choices(logits[logit_at : logit_at + count]):
                return False
            at, logit_at = at + 1, logit_at + count
    return True


def _tied_choices(logits: np.ndarray) -> set[int]:
    top_two = np.argsort(logits)[-2:]
    is_tied = len(top_two) == 2 and np.ptp(logits[top_two]) < ABSOLUTE
    return set(top_two) if is_tied else set()
