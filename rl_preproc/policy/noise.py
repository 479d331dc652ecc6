"""Randomness that depends on a seed and on a row's content, and on nothing else."""

from __future__ import annotations

import zlib

import numpy as np

from rl_preproc.spaces import Arrays

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _stream(start: np.ndarray, count: int) -> np.ndarray:
    return _mix(start[..., None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)


def row_noise(identity: Arrays, rows: int, width: int, seed: int) -> np.ndarray:
    """Uniform numbers inside (0, 1), `width` for each row, from the arrays that tell rows apart."""
    keys = _mix(np.full(rows, seed % 2**64, np.uint64) + _GOLDEN)
    for name, values in identity.items():
        size = int(np.prod(values.shape[1:]))
        salts = _stream(np.array(zlib.crc32(name.encode()), np.uint64), size)
        step = max(1, 2**16 // max(size, 1))
        for start in range(0, rows, step):
            part = values[start : start + step].reshape(-1, size)
            # A number hashes alike whether a file kept it as float32 or as float64.
            bits = (part.astype(np.float32) + np.float32(0)).view(np.uint32) if part.dtype.kind == "f" else part
            keys[start : start + step] += _mix(bits.astype(np.uint64) + salts).sum(1, dtype=np.uint64)
    return (((_stream(_mix(keys), width) >> np.uint64(41)) + 0.5) / 2**23).astype(np.float32)
