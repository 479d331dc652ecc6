"""`get_loader`: a worker's batches, inside a `PolicyTorchTrainer`'s loop."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np
import ray.train
import ray.train.torch

from rl_preproc.errors import InputError
from rl_preproc.training import worker
from rl_preproc.training.batching import Batch, Schedule, batches
from rl_preproc.training.shards import Shard


def get_loader(
    name: str = "train",
    batch_size: int = 256,
    shuffle: bool = False,
    columns: Sequence[str] | None = None,
    seed: int | None = None,
) -> Loader:
    """This worker's batches of a dataset, for any number of epochs.

    Over all workers each row comes once an epoch, and each worker takes the same number of steps.

    Example:
        >>> for batch in get_loader("train", batch_size=256, shuffle=True):
        ...     loss = cross_entropy(model(batch["obs"]), batch["policy_action"])

    Args:
        name: A key of the trainer's `datasets`.
        batch_size: The rows in each of a worker's batches, but for the last.
        shuffle: Give the worker's rows in a new order in each epoch.
        columns: The columns to give; by default all. A struct's fields are named as in "obs.position".
        seed: Loaders with one seed go through the same orders. Without it, each new loader goes on to new ones.

    Returns:
        An iterable with a length. A batch is a dict of tensors on the worker's device, with NumPy arrays for
        columns that hold no numbers.
    """
    job = worker.current_job()
    if name not in job.shards:
        raise InputError(f"there is no dataset {name!r}; the trainer has {list(job.shards)}.")
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise InputError(f"batch_size is {batch_size!r}; expected a positive number of rows.")
    chosen = None if columns is None else (columns,) if isinstance(columns, str) else tuple(columns)
    if chosen == ():
        raise InputError("columns is empty; name at least one, or leave it out for all.")
    epochs = job.epochs[name] if seed is None else count()
    return Loader(job.shards[name], int(batch_size), chosen, (seed or 0) if shuffle else None, epochs)


class Loader:
    def __init__(
        self, shard: Shard, batch_size: int, columns: tuple[str, ...] | None, seed: int | None, epochs: Iterator[int]
    ) -> None:
        fewest, most = shard.row_bounds()
        if fewest < 1:
            raise InputError("the dataset has too few rows to stream to every worker. Use stream=False.")
        # With batches of one row, a worker that has a row more takes it with its last.
        steps = min(math.ceil(most / batch_size), fewest)
        self._schedule = Schedule(steps=steps, batch_size=batch_size, fewest_rows=fewest)
        self._shard, self._columns, self._seed, self._epochs = shard, columns, seed, epochs
        self.batch_size = batch_size

    def __len__(self) -> int:
        return self._schedule.steps

    def set_epoch(self, epoch: int) -> None:
        """Go on with the order of this epoch, as after resuming from a checkpoint."""
        self._epochs = count(epoch)

    def __iter__(self) -> Iterator[Batch]:
        rng = None
        if self._seed is not None:
            rng = np.random.default_rng(
                [self._seed % 2**64, next(self._epochs), ray.train.get_context().get_world_rank()]
            )
        windows = self._shard.windows(self._columns, rng)
        return batches(windows, self._schedule, ray.train.torch.get_device(), rng, self._shard.mixing_bytes)
