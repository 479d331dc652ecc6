"""Runs a policy in torch: code that cannot be compiled, and everything on a GPU."""

from __future__ import annotations

import numpy as np
import torch

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import InputError
from rl_preproc.graph.graph import Graph
from rl_preproc.graph.parts import torch_dtype
from rl_preproc.graph.torch_state import default_torch_state
from rl_preproc.spaces import Arrays

# Enough values for a kernel launch to be worth it, and few enough for a small share of a GPU.
_GPU_TILE_VALUES = 2**24


class TorchRunner:
    def __init__(self, graph: Graph, outputs: tuple[str, ...], device: str) -> None:
        self.graph, self.outputs, self.device = graph, outputs, torch.device(device)
        self._gpu_graphs: dict[torch.device, Graph] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (self.graph.policy, self.outputs, str(self.device))

    def lanes(self) -> int:
        # On a CPU torch has threads of its own. A GPU and a stream are selected for the calling thread only.
        return 1

    def tile_rows(self, cached: int, width: int) -> int:
        if self.device.type == "cpu":
            return max(cached, 64)
        return max(_GPU_TILE_VALUES // width, 1)

    def __call__(self, feed: Arrays) -> Arrays:
        if self.device.type == "cpu":
            with default_torch_state():
                return self.graph.compute(feed, self.outputs)
        gpu = self._selected_gpu()
        with torch.cuda.device(gpu), default_torch_state(cuda=True):
            inputs = {name: _upload(x, gpu) for name, x in feed.items()}
            result = self._graph_on(gpu)(inputs, self.outputs)
            result = {name: _download(x) for name, x in result.items()}
        torch.cuda.current_stream(gpu).synchronize()
        return {name: np.asarray(x) for name, x in result.items()}

    def _selected_gpu(self) -> torch.device:
        """A bare "cuda" is the GPU that the calling thread has selected, which may change between calls."""
        if not torch.cuda.is_available():
            raise InputError(f"device={str(self.device)!r}, but torch sees no GPU here. Use device='cpu'.")
        if self.device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return self.device

    def _graph_on(self, gpu: torch.device) -> Graph:
        if gpu not in self._gpu_graphs:
            self._gpu_graphs[gpu] = Graph(self.graph.policy).to(gpu)
            torch.cuda.current_stream(gpu).synchronize()  # A later call may read the weights on another stream.
        return self._gpu_graphs[gpu]


def _upload(values: np.ndarray, gpu: torch.device) -> torch.Tensor | np.ndarray:
    if values.dtype == object:  # The episodes that a user's connector reads.
        return values
    # torch caches pinned buffers, and keeps each until its copy is done.
    pinned = torch.empty(values.shape, dtype=torch_dtype(values.dtype), pin_memory=True)
    np.copyto(pinned.numpy(), values)
    return pinned.to(gpu, non_blocking=True)


def _download(values: torch.Tensor | np.ndarray) -> torch.Tensor | np.ndarray:
    return values.to("cpu", non_blocking=True) if isinstance(values, torch.Tensor) else values


@default_torch_state()
def _rebuild(policy: Description, outputs: tuple[str, ...], device: str) -> TorchRunner:
    return TorchRunner(Graph(policy), outputs, device)
