"""The benchmarks' input tables, all seeded."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

FILE_ROWS = 250_000


def lists(values):
    return pa.FixedSizeListArray.from_arrays(pa.array(values.reshape(-1)), values[0].size)


def observations(rows, shape=(4,), seed=0):
    return np.random.default_rng(seed).standard_normal((rows, *shape), np.float32)


def episodes(rows, shape=(4,), longest=0):
    """Episodes in order, of uneven lengths with a median of 33, after one of `longest` steps."""
    lengths = np.r_[longest, np.random.default_rng(0).lognormal(3.5, 0.8, rows // 20).clip(2, 500)].astype(int)
    ids = np.repeat(np.arange(len(lengths)), lengths)[:rows]
    steps = np.arange(rows) - (np.cumsum(lengths) - lengths)[ids]
    return pa.table({"id": np.arange(rows), "episode_id": ids, "t": steps, "obs": lists(observations(rows, shape))})


def plain_files(folder, rows):
    if not folder.exists():
        folder.mkdir(parents=True)
        for start in range(0, rows, FILE_ROWS):
            count = min(FILE_ROWS, rows - start)
            table = pa.table({"id": np.arange(start, start + count), "obs": lists(observations(count, seed=start))})
            pq.write_table(table, folder / f"{start:09}.parquet")
    return folder


def episode_files(folder, rows, longest=0):
    if not folder.exists():
        folder.mkdir(parents=True)
        table = episodes(rows, longest=longest).take(np.random.default_rng(0).permutation(rows))
        for start in range(0, rows, FILE_ROWS):
            pq.write_table(table.slice(start, FILE_ROWS), folder / f"{start:09}.parquet")
    return folder
