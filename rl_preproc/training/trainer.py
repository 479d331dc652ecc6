"""`PolicyTorchTrainer`: a `TorchTrainer` whose datasets arrive with a policy's outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
from ray.data import Preprocessor
from ray.train.torch import TorchTrainer

from rl_preproc.cluster import capacity, safekeeping
from rl_preproc.cluster.capacity import Need
from rl_preproc.cluster.failures import own_errors
from rl_preproc.data.blocks import map_tables
from rl_preproc.data.preprocessor import PolicyPreprocessor
from rl_preproc.errors import InputError
from rl_preproc.training.tensors import Tensors

_in_this_worker: list[Any] = []


class PolicyTorchTrainer(TorchTrainer):
    """Applies `preprocessor` to every dataset, then trains as `TorchTrainer` does.

    Example:
        >>> PolicyTorchTrainer(loop, preprocessor=pre, datasets={"train": ds}, scaling_config=...).fit()

    Args:
        train_loop_per_worker: As for `TorchTrainer`. It may call `get_policy` and `get_preprocessor`.
        preprocessor: A `PolicyPreprocessor`, or a fitted `Chain` that holds one.
        stream: By default the policy runs once, before the workers take their CPUs, and every epoch
            reuses the result. True runs it in each epoch beside the workers, for data too large to keep.
        check_resources: False skips the refusal of plans that do not fit, as when nodes are still joining.
        **trainer_arguments: Those of `TorchTrainer`.
    """

    datasets: dict[str, Any]

    def __init__(
        self,
        train_loop_per_worker: Callable[..., Any],
        *,
        preprocessor: Preprocessor,
        stream: bool = False,
        check_resources: bool = True,
        **trainer_arguments: Any,
    ) -> None:
        if hasattr(TorchTrainer, "as_trainable"):  # V1 rebuilds a trainer from its arguments, without our data.
            raise InputError("Ray Train V1 is not supported. Unset RAY_TRAIN_V2_ENABLED, or set it to 1.")
        self._stages = list(_policy_stages(preprocessor))
        if not self._stages:
            raise InputError(f"preprocessor is {preprocessor!r}; expected a PolicyPreprocessor, or a Chain with one.")
        datasets = {} if trainer_arguments.get("datasets") is None else trainer_arguments["datasets"]
        if not isinstance(datasets, Mapping):
            raise InputError(f"datasets is a {type(datasets).__name__}; expected a dict, as in {{'train': ds}}.")
        trainer_arguments["datasets"] = dict(datasets)
        super().__init__(_with_preprocessor(train_loop_per_worker, preprocessor), **trainer_arguments)
        self.preprocessor, self.stream, self.check_resources = preprocessor, stream, check_resources

    def fit(self) -> Any:
        sources = dict(self.datasets)
        workers = self.scaling_config.num_workers
        fewest, most = workers if isinstance(workers, tuple) else (workers, workers)
        try:
            with capacity.asking(), own_errors():
                if self.check_resources:
                    self._check_room(fewest, most)
                # In place, since older Ray versions hand this very dict on when the trainer is built.
                self.datasets.update({name: self._prepare(name, ds, most) for name, ds in sources.items()})
                return super().fit()
        finally:
            self.datasets.update(sources)

    def _check_room(self, fewest: int, most: int) -> None:
        each = {name: total / most for name, total in self.scaling_config.total_resources.items()}
        workers = [Need("Train workers", each, fewest)]
        data = [Need("reading the data and applying the policy", {"CPU": 1})]
        if gpus := sum(stage.num_gpus for stage in self._stages):
            data.append(Need("the policy", {"GPU": gpus}, len(self.datasets) if self.stream else 1))
        fix = "Use fewer or smaller workers, or a larger cluster"
        if self.stream:
            capacity.require(workers + data, f"{fix}, or stream=False, which applies the policy before they start.")
        else:
            capacity.require(workers, f"{fix}.")
            capacity.require(data, "Use a larger cluster.")

    def _prepare(self, name: str, source: Any, workers: int) -> ray.data.Dataset:
        source = source() if callable(source) else source
        tensors = Tensors([stage.broadcast.value for stage in self._stages])
        ds = map_tables(self.preprocessor.transform(source), tensors.convert)
        if self.stream:
            rows = len(source.take(workers))
        else:
            ds = ds.materialize()
            rows = ds.count()
        if rows < workers:
            raise InputError(
                f"dataset {name!r} has {rows} rows, fewer than the {workers} workers, so each would get none. "
                "Use more data or fewer workers."
            )
        if not self.stream and safekeeping.could_be_stranded(self.scaling_config.total_resources.get("CPU", 0)):
            return safekeeping.on_this_node(ds)
        return ds


def get_preprocessor() -> Any:
    """Inside a `PolicyTorchTrainer`'s loop, its preprocessor, as for storing it in a checkpoint."""
    if not _in_this_worker:
        raise InputError("get_preprocessor and get_policy work only inside a PolicyTorchTrainer's training loop.")
    return _in_this_worker[-1]


def get_policy() -> Any:
    """Inside a `PolicyTorchTrainer`'s loop, its `Policy`, or a dict of them by agent id."""
    return next(_policy_stages(get_preprocessor())).policy


def _policy_stages(preprocessor: Any) -> Iterator[PolicyPreprocessor]:
    if isinstance(preprocessor, PolicyPreprocessor):
        yield preprocessor
    for part in getattr(preprocessor, "preprocessors", ()):
        yield from _policy_stages(part)


def _remember(preprocessor: Preprocessor) -> None:
    _in_this_worker[:] = [preprocessor]


def _with_preprocessor(loop: Callable[..., Any], preprocessor: Preprocessor) -> Callable[..., Any]:
    @functools.wraps(loop)  # Ray Train reads the signature to decide whether to pass a config.
    def run(*args: Any) -> Any:
        _remember(preprocessor)
        return loop(*args)

    return run
