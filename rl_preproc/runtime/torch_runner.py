"""Runs a policy in torch: code that cannot be compiled, and everything on a GPU."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
import torch

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import InputError
from rl_preproc.graph.graph import Graph
from rl_preproc.graph.torch_state import default_torch_state
from rl_preproc.spaces import Arrays

# Enough values for a kernel launch to be worth it, and few enough for a small share of a GPU.
_GPU_TILE_VALUES = 2**24


class TorchRunner:
    def __init__(self, graph: Graph, outputs: tuple[str, ...], device: str) -> None:
        self.graph, self.outputs, self.device = graph, outputs, torch.device(device)
        self._streams = threading.local()
        self._on_device: Graph | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.graph.policy, self.outputs, str(self.device))

    def lanes(self) -> int:
        # On a GPU each calling thread has a stream, so one tile's copies overlap another's compute.
        return 1 if self.device.type == "cpu" else 3

    def tile_rows(self, cached: int, width: int) -> int:
        return max(cached, 64) if self.device.type == "cpu" else max(_GPU_TILE_VALUES // width, 1)

    def __call__(self, feed: Arrays) -> Arrays:
        if self.device.type == "cpu":
            with default_torch_state():
                return self.graph.compute(feed, self.outputs)
        if not torch.cuda.is_available():
            raise InputError(f"device={str(self.device)!r}, but torch sees no GPU here. Use device='cpu'.")
        if not hasattr(self._streams, "own"):
            self._streams.own = torch.cuda.Stream(self.device)
        with torch.cuda.stream(self._streams.own), torch.no_grad():
            inputs = {name: x if x.dtype == object else self._upload(x) for name, x in feed.items()}
            with default_torch_state():
                if self._on_device is None:
                    self._on_device = Graph(self.graph.policy).to(self.device)
                    torch.cuda.synchronize(self.device)
                result = self._on_device(inputs, self.outputs)
            result = {name: x.to("cpu", non_blocking=True) if torch.is_tensor(x) else x for name, x in result.items()}
        self._streams.own.synchronize()
        return {name: np.asarray(x) for name, x in result.items()}

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        # torch caches pinned buffers, and keeps each until its copy is done.
        pinned = torch.empty(values.shape, dtype=torch.from_numpy(np.empty(0, values.dtype)).dtype, pin_memory=True)
        np.copyto(pinned.numpy(), values)
        return pinned.to(self.device, non_blocking=True)


@default_torch_state()
def _rebuild(policy: Description, outputs: tuple[str, ...], device: str) -> TorchRunner:
    return TorchRunner(Graph(policy), outputs, device)
