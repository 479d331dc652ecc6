"""A TensorFlow policy's variables, handed out a layer at a time in torch's axis order."""

from __future__ import annotations

import re
from typing import NamedTuple

import numpy as np

from rl_preproc.checkpoints import decoding
from rl_preproc.errors import CheckpointError


class LayoutError(CheckpointError):
    """The weights are not those of the model that the config and the spaces describe."""

    def __init__(self, fault: str) -> None:
        super().__init__(
            f"the weights do not fit the config and the spaces: {fault}. If you pass config, observation_space or "
            "action_space, they must be as in training; a model of your own must be named in the config."
        )


class _Variable(NamedTuple):
    layer: str | None
    role: str | None
    value: np.ndarray


class Variables:
    """Graph mode names them `SCOPE/LAYER/ROLE`. Eager mode saves a bare list, so layers must be taken in order."""

    def __init__(self, saved: dict[str, object] | list[object]) -> None:
        self.named = isinstance(saved, dict)
        self.taken = 0
        if isinstance(saved, dict):
            self._left = [_named(name, value) for name, value in saved.items()]
        else:
            self._left = [_Variable(None, None, decoding.array(value)) for value in saved]

    def __len__(self) -> int:
        return len(self._left)

    def has(self, layer: str) -> bool:
        return any(_is(one.layer, layer) for one in self._left)

    def has_role(self, role: str) -> bool:
        return any(one.role == role for one in self._left)

    def has_parts(self) -> bool:
        """Whether they are a ComplexInputNetwork's, whose last layers are its logits and its value."""
        if self.named:
            return self.has("logits") and not self.has("values")
        # Each part's model has a value head of its own. A target network doubles those of any model.
        heads = [one for one in self._left if one.value.ndim == 2 and one.value.shape[1] == 1]
        return any(one.value.ndim == 4 for one in self._left) or len(heads) > 2

    def take(self, layer: str, role: str) -> np.ndarray:
        """The first of that name. Later ones belong to a critic or to a target network."""
        for index, one in enumerate(self._left):
            if not self.named or (_is(one.layer, layer) and _is(one.role, role)):
                self.taken += 1
                return self._left.pop(index).value
        raise LayoutError(f"there is no layer {layer}")

    def layer(self, name: str, outputs: int | None, axes: int = 2) -> tuple[np.ndarray, np.ndarray]:
        """The weight and the bias of a dense layer or, with 4 axes, of a convolution."""
        kernel, bias = self.take(name, "kernel"), self.take(name, "bias")
        if kernel.ndim != axes or bias.shape != kernel.shape[-1:] or outputs not in (None, len(bias)):
            raise LayoutError(f"the layer {name} has shape {kernel.shape}, where {outputs} outputs are expected")
        return np.ascontiguousarray(kernel.T if axes == 2 else kernel.transpose(3, 2, 0, 1)), bias


def _named(name: str, value: object) -> _Variable:
    *scopes, role = name.partition(":")[0].split("/")
    layer = "log_std" if _is(role, "log_std") else "".join(scopes[-1:])
    return _Variable(layer, role, decoding.array(value))


def _is(found: str | None, name: str) -> bool:
    """TensorFlow numbers the names that it has seen before."""
    return found is not None and re.fullmatch(rf"{name}(_\d+)?", found) is not None
