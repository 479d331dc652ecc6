"""Keep the caller's torch settings out of a policy's answers."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol

import torch

# The ONNX exporter and several of the settings below are global, and old-stack models keep state between calls.
_lock = threading.RLock()


class _Operation(Protocol):
    fp32_precision: str


@contextmanager
def default_torch_state(*, cuda: bool = False) -> Iterator[None]:
    """Torch as a new process has it, in full float32, without gradients and for one thread at a time.

    `cuda` also turns off TF32, which GPUs use for convolutions and LSTMs by default.
    """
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
        _forbid_rounding(stack, cuda)
        yield


def _forbid_rounding(stack: ExitStack, cuda: bool) -> None:
    """Keep float32 products out of TF32 and bfloat16 until the stack closes."""
    operations = _operations(cuda)
    if cuda:
        # The older switches overwrite the newer ones, so all of these are put back, and last.
        for operation in operations:
            stack.callback(_restore, operation, operation.fp32_precision)
        _turn_off_older_switches(stack)
    for operation in operations:
        if operation.fp32_precision in ("tf32", "bf16"):
            stack.callback(_restore, operation, operation.fp32_precision)
            operation.fp32_precision = "ieee"


def _operations(cuda: bool) -> list[_Operation]:
    if not hasattr(torch.backends, "fp32_precision"):  # Before torch 2.9.
        return []
    backends: Any = torch.backends  # Its stubs lack these.
    operations = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    if cuda:
        operations += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    return operations


def _turn_off_older_switches(stack: ExitStack) -> None:
    """torch raises on reading one that disagrees with the newer ones: here, if the caller used those, or later."""
    with suppress(RuntimeError):
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            stack.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32:
            stack.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False


def _restore(operation: _Operation, precision: str) -> None:
    # A precision that was inherited from torch.backends must go on following it.
    operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
