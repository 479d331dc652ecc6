"""`PolicyTorchTrainer`: a `TorchTrainer` whose datasets arrive with a policy's outputs."""

from __future__ import annotations

import dataclasses
import functools
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
from ray.data import Dataset, Preprocessor
from ray.train.torch import TorchTrainer

from rl_preproc.cluster import capacity
from rl_preproc.cluster.capacity import Need
from rl_preproc.cluster.failures import own_errors
from rl_preproc.data.chains import policy_steps, read_through
from rl_preproc.defaults import RESOURCE_TIMEOUT_S
from rl_preproc.errors import InputError
from rl_preproc.logs.files import Paths
from rl_preproc.storage import Location
from rl_preproc.training import durable
from rl_preproc.training.tensors import TensorColumns

_FIX = "Use fewer or smaller workers, or a larger cluster"
_in_this_worker: list[Any] = []


class PolicyTorchTrainer(TorchTrainer):
    """Applies `preprocessor` to every dataset, then trains as `TorchTrainer` does.

    Example:
        >>> PolicyTorchTrainer(loop, preprocessor=pre, datasets={"train": "logs/"}, scaling_config=...).fit()

    Args:
        train_loop_per_worker: As for `TorchTrainer`. It may call `get_policy` and `get_preprocessor`.
        preprocessor: A `PolicyPreprocessor`, or a fitted `Chain` that holds one.
        stream: By default the policy runs once, before the workers take their CPUs, and every epoch
            reuses the result. True runs it in each epoch beside the workers, for data too large to keep.
        check_resources: False leaves all waiting to Ray, which has no deadline.
        resource_timeout: The seconds to wait for the cluster to have room.
        **trainer_arguments: Those of `TorchTrainer`. Its `datasets` may also be what `PolicyPreprocessor.read` takes.
    """

    datasets: dict[str, Any]
    scaling_config: ray.train.ScalingConfig

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        preprocessor: Preprocessor,
        stream: bool = False,
        check_resources: bool = True,
        resource_timeout: float = RESOURCE_TIMEOUT_S,
        **trainer_arguments: Any,
    ) -> None:
        if hasattr(TorchTrainer, "as_trainable"):  # V1 rebuilds a trainer from its arguments, without our data.
            raise InputError("Ray Train V1 is not supported. Unset RAY_TRAIN_V2_ENABLED, or set it to 1.")
        self._steps = policy_steps(preprocessor)
        if not self._steps:
            raise InputError(f"preprocessor is {preprocessor!r}; expected a PolicyPreprocessor, or a Chain with one.")
        datasets = {} if trainer_arguments.get("datasets") is None else trainer_arguments["datasets"]
        if not isinstance(datasets, Mapping):
            raise InputError(f"datasets is a {type(datasets).__name__}; expected a dict, as in {{'train': ds}}.")
        trainer_arguments["datasets"] = dict(datasets)
        super().__init__(_with_preprocessor(train_loop_per_worker, preprocessor), **trainer_arguments)
        self.preprocessor, self.stream = preprocessor, stream
        self.check_resources, self.resource_timeout = check_resources, resource_timeout

    def fit(self) -> ray.train.Result:
        with ExitStack() as cleanup, own_errors():
            cleanup.callback(self.datasets.update, dict(self.datasets))
            cleanup.callback(setattr, self, "scaling_config", self.scaling_config)
            workers, data = self._needs()
            if self.stream:
                self._wait_for([workers, *data], ", or stream=False, which applies the policy before they start")
                self._leave_room_for(data)
            else:
                if self.check_resources:
                    capacity.refuse_impossible([workers], f"{_FIX}.")
                self._wait_for(data)
            # In place, since older Ray versions hand this very dict on when the trainer is built.
            self.datasets.update({name: self._prepare(name, ds, cleanup) for name, ds in self.datasets.items()})
            if not self.stream:
                self._wait_for([workers])
            return super().fit()

    @property
    def _worker_range(self) -> tuple[int, int]:
        count = self.scaling_config.num_workers
        return count if isinstance(count, tuple) else (count, count)

    def _needs(self) -> tuple[Need, list[Need]]:
        """What the fewest workers hold, and what the data needs beside or before them."""
        fewest, most = self._worker_range
        each = {name: total / most for name, total in self.scaling_config.total_resources.items()}
        pools = len(self.datasets) if self.stream else 1
        data = [Need("reading the data and applying the policy", {"CPU": 1})]
        data += [Need("the policy", {"GPU": step.gpu_share}, pools) for step in self._steps]
        return Need("Train workers", each, fewest), data

    def _wait_for(self, needs: list[Need], other_fix: str = "") -> None:
        if self.check_resources:
            capacity.wait_for(needs, f"{_FIX}{other_fix}.", self.resource_timeout)

    def _leave_room_for(self, data: list[Need]) -> None:
        """Elastic Train takes as many workers as fit, which would leave a stream nothing to run on."""
        (fewest, most), (workers, _) = self._worker_range, self._needs()
        left = ray.cluster_resources()
        for need in (*data, *capacity.held_by_caller()):
            left |= {name: left.get(name, 0) - need.count * amount for name, amount in need.bundle.items()}
        contested = {name: x for name, x in workers.bundle.items() if any(name in need.bundle for need in data)}
        if fewest < most and contested:
            fitting = max(fewest, min(most, capacity.holders_that_fit(contested, left)))
            self.scaling_config = dataclasses.replace(self.scaling_config, num_workers=(fewest, fitting))

    def _prepare(self, name: str, source: Dataset | Paths, cleanup: ExitStack) -> Dataset:
        source, workers = source() if callable(source) else source, self._worker_range[1]
        # Beside the workers, each dataset has room for just one of the policy's GPU workers.
        concurrency = 1 if self.stream and any(step.gpu_share for step in self._steps) else None
        if isinstance(source, Dataset):
            ds = self.preprocessor.transform(source, concurrency=concurrency)
        else:
            ds = read_through(self.preprocessor, source, concurrency)
        tensors = TensorColumns([step.stage for step in self._steps])
        ds = ds.map_batches(tensors.convert, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)
        if self.stream:
            rows = len((source if isinstance(source, Dataset) else ds).take(workers))
        else:
            ds = ds.materialize()
            rows = ds.count()
        if rows < workers:
            raise InputError(
                f"dataset {name!r} has {rows} rows, fewer than the {workers} workers, so each would get none. "
                "Use more data or fewer workers."
            )
        if not self.stream and durable.could_be_stranded(self.scaling_config.total_resources.get("CPU", 0)):
            storage = self.run_config.storage_filesystem, str(self.run_config.storage_path)
            folder = Location.on(*storage) / f"rl-preproc-data-{uuid.uuid4().hex[:8]}"
            cleanup.callback(folder.delete)
            return durable.through_storage(ds, folder)
        return ds


def get_preprocessor() -> Any:
    """Inside a `PolicyTorchTrainer`'s loop, its preprocessor, as for storing it in a checkpoint."""
    if not _in_this_worker:
        raise InputError("get_preprocessor and get_policy work only inside a PolicyTorchTrainer's training loop.")
    return _in_this_worker[-1]


def get_policy() -> Any:
    """Inside a `PolicyTorchTrainer`'s loop, its `Policy`, or a dict of them by agent id."""
    return policy_steps(get_preprocessor())[0].policy


def _remember(preprocessor: Preprocessor) -> None:
    _in_this_worker[:] = [preprocessor]


def _with_preprocessor(loop: Callable[..., Any], preprocessor: Preprocessor) -> Callable[..., Any]:
    @functools.wraps(loop)  # Ray Train reads the signature to decide whether to pass a config.
    def run(*args: Any) -> Any:
        _remember(preprocessor)
        return loop(*args)

    return run
