"""`PolicyTorchTrainer`: a `TorchTrainer` whose datasets arrive with a policy's outputs."""

from __future__ import annotations

import dataclasses
import os
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import ray
from ray.data import Dataset, Preprocessor
from ray.train.torch import TorchTrainer

from rl_preproc.cluster import capacity
from rl_preproc.cluster.calm import calm, calm_actors, calm_dataset, say
from rl_preproc.cluster.capacity import Need
from rl_preproc.cluster.failures import own_errors
from rl_preproc.data.chains import policy_steps, read_through, scan_for, steps
from rl_preproc.data.workers import with_own_context
from rl_preproc.defaults import RESOURCE_TIMEOUT_S
from rl_preproc.errors import InputError
from rl_preproc.logs.files import Paths
from rl_preproc.storage import Location
from rl_preproc.training import durable
from rl_preproc.training.shards import Shard, StoredShard, StreamedShard
from rl_preproc.training.tensors import TensorColumns
from rl_preproc.training.worker import Job, with_job

_FIX = "Use fewer or smaller workers, or a larger cluster"
_FEW_WORKERS = 16


class PolicyTorchTrainer(TorchTrainer):
    """Applies `preprocessor` to every dataset, then trains as `TorchTrainer` does.

    Example:
        >>> PolicyTorchTrainer(loop, preprocessor=pre, datasets={"train": "logs/"}, scaling_config=...).fit()

    Args:
        train_loop_per_worker: As for `TorchTrainer`. It may call `get_loader`, `get_policy` and
            `get_preprocessor`.
        preprocessor: A `PolicyPreprocessor`, or a fitted `Chain` that holds one.
        stream: By default the policy runs once, before the workers take their CPUs, and every epoch
            reuses the result. True runs it in each epoch beside the workers, for data too large to keep.
        check_resources: False leaves all waiting to Ray, which has no deadline.
        resource_timeout: The seconds to wait for the cluster to have room.
        verbose: Show Ray's full output, in place of a line for each phase.
        **trainer_arguments: Those of `TorchTrainer`. Its `datasets` may also be what `PolicyPreprocessor.read` takes.
    """

    datasets: dict[str, Any]
    scaling_config: ray.train.ScalingConfig
    train_loop_per_worker: Callable[..., Any]

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        preprocessor: Preprocessor,
        stream: bool = False,
        check_resources: bool = True,
        resource_timeout: float = RESOURCE_TIMEOUT_S,
        verbose: bool = False,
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
        super().__init__(train_loop_per_worker, **trainer_arguments)
        self.preprocessor, self.stream, self.verbose = preprocessor, stream, verbose
        self.check_resources, self.resource_timeout = check_resources, resource_timeout

    def fit(self) -> ray.train.Result:
        with ExitStack() as cleanup, own_errors():
            cleanup.callback(self.__dict__.update, dict(self.__dict__))  # So that `fit` can be called again.
            if not self.verbose:
                self._calm_down(cleanup)
            workers, data = self._needs()
            if self.stream:
                self._wait_for([workers, *data], ", or stream=False, which applies the policy before they start")
                self._leave_room_for(data)
            else:
                if self.check_resources:
                    capacity.refuse_impossible([workers], f"{_FIX}.")
                self._wait_for(data)
            sources, self.datasets = self.datasets, {}
            shards = {name: self._add_dataset(name, source, cleanup) for name, source in sources.items()}
            if not self.stream:
                self._wait_for([workers])
            job = Job(preprocessor=self.preprocessor, shards=shards, verbose=self.verbose)
            self.train_loop_per_worker = with_job(self.train_loop_per_worker, job)
            began = time.perf_counter()
            self._say(f"training with num_workers={self.scaling_config.num_workers}.")
            self._tune_controller(cleanup)
            with nullcontext() if self.verbose else calm_actors():
                result = super().fit()
            self._say(f"trained in {time.perf_counter() - began:.1f} s. {_summary(result)}")
            return result

    def _calm_down(self, cleanup: ExitStack) -> None:
        cleanup.enter_context(calm())
        logging_config = self.run_config.logging_config
        if logging_config.log_level == "INFO":  # Ray's default, for its controller and its workers.
            cleanup.callback(setattr, logging_config, "log_level", "INFO")
            logging_config.log_level = "WARNING"

    def _tune_controller(self, cleanup: ExitStack) -> None:
        """Ray Train takes these from the environment. What the user has set there stands."""
        settings = {}
        if self._worker_range[1] <= _FEW_WORKERS:  # Each report, and the end, wait for the next check: up to 2 s.
            settings["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.25"
        if capacity.is_local():  # No one drains its only node, and the watcher takes seconds of a core to start.
            settings["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"] = "0"
        for name in settings.keys() - os.environ.keys():
            os.environ[name] = settings[name]
            cleanup.callback(os.environ.pop, name, None)

    def _say(self, line: str) -> None:
        if not self.verbose:
            say(line)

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

    def _add_dataset(self, name: str, source: Dataset | Paths, cleanup: ExitStack) -> Shard:
        """Put the preprocessed dataset where `get_dataset_shard` finds it, and give what `get_loader` needs of it."""
        began, (fewest, most) = time.perf_counter(), self._worker_range
        source = source() if callable(source) else source
        ds = self._preprocessed(source)
        ds = ds if self.stream else self._materialized(ds, cleanup)
        rows = self._count(source, ds) if self.stream else ds.count()
        if rows < most:
            raise InputError(
                f"dataset {name!r} has {rows} rows, fewer than the {most} workers, so each would get none. "
                "Use more data or fewer workers."
            )
        self.datasets[name] = ds
        to_split = self.data_config._datasets_to_split  # DataConfig offers no other way to read its argument.
        is_split = to_split == "all" or name in to_split
        if not self.stream:
            self._say(f"applied the policy to {rows:,} rows of {name!r} in {time.perf_counter() - began:.1f} s.")
            return StoredShard.of(ds, is_split)
        shard = StreamedShard(name, rows, is_split)
        twins = shard.padded_twins(ds, range(fewest, most + 1))
        self.datasets |= twins
        if to_split != "all":
            cleanup.callback(setattr, self.data_config, "_datasets_to_split", to_split)
            self.data_config._datasets_to_split = [*to_split, *twins]
        return shard

    def _preprocessed(self, source: Dataset | Paths) -> Dataset:
        # Beside the workers, each dataset has room for just one of the policy's GPU workers.
        concurrency = 1 if self.stream and any(step.gpu_share for step in self._steps) else None
        if isinstance(source, Dataset):
            ds = self.preprocessor.transform(source, concurrency=concurrency)
        else:
            ds = read_through(self.preprocessor, source, concurrency)
        tensors = TensorColumns([step.stage for step in self._steps])
        ds = ds.map_batches(tensors.convert, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)
        return self._own(ds)

    def _count(self, source: Dataset | Paths, preprocessed: Dataset) -> int:
        """The rows, without running the policy unless a step of the user's own may drop some."""
        if not all(type(step).__module__.startswith(("ray.", "rl_preproc.")) for step in steps(self.preprocessor)):
            return preprocessed.count()
        return self._own(source).count() if isinstance(source, Dataset) else scan_for(self.preprocessor, source).rows

    def _own(self, ds: Dataset) -> Dataset:
        ds = with_own_context(ds)
        if not self.verbose:
            calm_dataset(ds.context, announce=False)
        return ds

    def _materialized(self, ds: Dataset, cleanup: ExitStack) -> Dataset:
        ds = ds.materialize()
        if not ds.count() or not durable.could_be_stranded(self.scaling_config.total_resources.get("CPU", 0)):
            return ds
        storage = Location.on(self.run_config.storage_filesystem, str(self.run_config.storage_path))
        folder = storage / f"rl-preproc-data-{uuid.uuid4().hex[:8]}"
        cleanup.callback(folder.delete)
        return self._own(durable.through_storage(ds, folder))


def _summary(result: ray.train.Result) -> str:
    metrics = f"Metrics: {result.metrics}. " if result.metrics else ""
    if result.checkpoint:
        return f"{metrics}Checkpoint: {Location.of(result.checkpoint)}"
    return f"{metrics}The loop reported no checkpoint."
