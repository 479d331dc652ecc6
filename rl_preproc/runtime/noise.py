"""The uniform numbers behind `sampled_action`, as a hash of a seed and of what tells each row apart."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_VALUES_AT_ONCE = 2**16


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _stream(start: np.ndarray, count: int) -> np.ndarray:
    return _mix(start[..., None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)


def hash_rows(arrays: Iterable[np.ndarray], rows: int, seed: int = 0) -> np.ndarray:
    """A 64-bit hash of each row's numbers in these arrays."""
    keys = _mix(np.full(rows, seed % 2**64, np.uint64) + _GOLDEN)
    for values in arrays:
        size = math.prod(values.shape[1:])
        salts = _stream(np.zeros((), np.uint64), size)
        step = max(1, _VALUES_AT_ONCE // max(size, 1))
        for start in range(0, rows, step):
            part = values[start : start + step].reshape(-1, size)
            if part.dtype.kind == "f":  # A number hashes alike whether a file kept it as float32 or as float64.
                part = (part.astype(np.float32) + np.float32(0)).view(np.uint32)
            keys[start : start + step] += _mix(part.astype(np.uint64) + salts).sum(1, dtype=np.uint64)
        keys = _mix(keys)
    return keys


def uniform(keys: np.ndarray, width: int) -> np.ndarray:
    """`width` numbers inside (0, 1) for each key."""
    return (((_stream(keys, width) >> np.uint64(41)) + 0.5) / 2**23).astype(np.float32)
