"""Put a value in the object store once, and unpack it once in each worker."""

from __future__ import annotations

import pickle
from collections import OrderedDict
from typing import Any, Generic, TypeVar

import ray
from ray import cloudpickle

from rl_preproc.cluster.connection import ensure_ray

T = TypeVar("T")

_KEPT = 4
_unpacked: OrderedDict[str, Any] = OrderedDict()


class Handle(Generic[T]):
    """Travels to workers in place of the value."""

    def __init__(self, value: T) -> None:
        ensure_ray()
        # Bytes, so that no worker can write to arrays that others share.
        self._ref = ray.put(cloudpickle.dumps(value))

    def get(self) -> T:
        key = self._ref.hex()
        if key not in _unpacked:
            _unpacked[key] = pickle.loads(ray.get(self._ref))
            if len(_unpacked) > _KEPT:
                _unpacked.popitem(last=False)
        _unpacked.move_to_end(key)
        return _unpacked[key]


class Broadcast(Generic[T]):
    """Gives the same handle while Ray runs, and a fresh one after a restart or in another process."""

    def __init__(self, value: T) -> None:
        self.value = value
        self._put: tuple[Any, Handle[T]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Broadcast, (self.value,)

    def handle(self) -> Handle[T]:
        ensure_ray()
        context = ray.get_runtime_context()
        connection = context.get_node_id(), context.get_job_id()
        if self._put is None or self._put[0] != connection:
            self._put = connection, Handle(self.value)
        return self._put[1]
