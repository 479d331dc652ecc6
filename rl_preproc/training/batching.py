"""Cut a worker's rows into a fixed number of batches, in a random order, at the speed of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from rl_preproc.training.tensors import WideRows, Window

Batch = dict[str, torch.Tensor | np.ndarray]

# One gather serves many small batches, and its result still fits a core's cache.
_GATHER_BYTES = 2**20


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """An epoch of one worker, which has at least `fewest_rows` rows."""

    steps: int
    batch_size: int
    fewest_rows: int

    @property
    def full_steps(self) -> int:
        """The leading batches that can be full, and still leave a row for each later one."""
        if self.batch_size == 1:
            return self.steps - 1
        return min(self.steps - 1, (self.fewest_rows - self.steps) // (self.batch_size - 1))


def batches(
    windows: Iterable[Window],
    schedule: Schedule,
    device: torch.device,
    rng: np.random.Generator | None,
    mixing_bytes: int = 0,
) -> Iterator[Batch]:
    """Each row of the windows once. With `rng`, up to `mixing_bytes` of a window are shuffled into the next."""
    size, full_left = schedule.batch_size, schedule.full_steps
    window: Window = {}
    order = np.empty(0, np.int64)
    for arriving in windows:
        if len(order):
            arriving = {name: _joined(window[name].take(order, axis=0), values) for name, values in arriving.items()}
        window = arriving
        order = np.arange(_rows(window)) if rng is None else rng.permutation(_rows(window))
        held = 0 if rng is None else mixing_bytes // _row_bytes(window)
        count = min(full_left, max(len(order) - held, 0) // size)
        yield from _full_batches(window, order[: count * size], size, device)
        order, full_left = order[count * size :], full_left - count
    yield from _full_batches(window, order[: full_left * size], size, device)
    for rows in np.array_split(order[full_left * size :], schedule.steps - schedule.full_steps):
        yield _gather(window, rows, device)


def _full_batches(window: Window, order: np.ndarray, size: int, device: torch.device) -> Iterator[Batch]:
    at_once = size * max(_GATHER_BYTES // (size * _row_bytes(window)), 1)
    for start in range(0, len(order), at_once):
        rows = order[start : start + at_once]
        stacked = [values.reshape(-1, size, *values.shape[1:]) for values in _gather(window, rows, device).values()]
        for parts in zip(*stacked):
            yield dict(zip(window, parts))


def _gather(window: Window, rows: np.ndarray, device: torch.device) -> Batch:
    """A copy, so that what the loop does to a batch leaves later epochs alone."""
    taken = {name: values.take(rows, axis=0) for name, values in window.items()}
    return {name: torch.from_numpy(x).to(device) if x.dtype.kind in "biuf" else x for name, x in taken.items()}


def _joined(first: np.ndarray, arriving: np.ndarray | WideRows) -> np.ndarray:
    second = arriving.take(np.arange(arriving.shape[0]), axis=0) if isinstance(arriving, WideRows) else arriving
    if first.shape[1:] == second.shape[1:]:
        return np.concatenate([first, second])
    return np.fromiter([*first, *second], object)  # Lists that had one length in one window only.


def _rows(window: Window) -> int:
    return next(iter(window.values())).shape[0]


def _row_bytes(window: Window) -> int:
    return max(sum(math.prod(values.shape[1:]) * values.dtype.itemsize for values in window.values()), 1)
