"""Keep the caller's torch settings out of a policy's answers."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

# The ONNX exporter and several of the settings below are global, and old-stack models keep state between calls.
_lock = threading.RLock()


@contextmanager
def default_torch_state() -> Iterator[None]:
    """Torch as a new process has it, in full float32, without gradients and for one thread at a time."""
    with _lock, ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        for backend, setting, exact in _rounding_settings():
            stack.callback(setattr, backend, setting, getattr(backend, setting))
            setattr(backend, setting, exact)
        yield


def _rounding_settings() -> list[tuple[object, str, object]]:
    """The settings that now let float32 products run in TF32 or bfloat16, each with the value that forbids it."""
    matmul, cudnn, mkldnn = torch.backends.cuda.matmul, torch.backends.cudnn, torch.backends.mkldnn
    if not hasattr(torch.backends, "fp32_precision"):  # Before torch 2.9.
        return [(backend, "allow_tf32", False) for backend in (matmul, cudnn) if backend.allow_tf32]
    paths = [(mkldnn, "matmul"), (mkldnn, "conv"), (mkldnn, "rnn")]
    backends = [getattr(*path) for path in paths]
    if torch.cuda.is_initialized():
        backends += [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    return [(backend, "fp32_precision", "ieee") for backend in backends if backend.fp32_precision in ("tf32", "bf16")]
