"""RLlib's networks behind one interface.

A file here adds an algorithm by defining a `Network` whose `rllib_names` hold RLlib's class names for it.
"""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from rl_preproc.checkpoints import limits
from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import CheckpointError
from rl_preproc.graph.discovery import class_for
from rl_preproc.graph.parts import Component, Memory, TensorsByName


class Network(Component):
    """Computes "dist_inputs" or else the raw "action" leaves, and whichever of `offers` are wanted."""

    module: Any
    distribution: Any = None
    offers: set[str]
    trainable: list[str]  # The parameters that it was built to learn.
    # For one row, where the module has no layers that the compiler could measure.
    multiplications = width = 0
    may_mix_rows = False  # Whether it must be shown to compute each row alone.
    acts_at_random = False  # Whether even its greedy action is a draw.

    def __init__(self, policy: Description) -> None:
        super().__init__()

    def forward(self, obs: Any, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        raise NotImplementedError

    def q_of(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        """The critic's Q for flat, raw Box actions, one number a row. Needed where `offers` has "q_logged"."""
        raise NotImplementedError

    def saved_weights(self) -> dict[str, torch.Tensor]:
        """The present weights, by the names that they have in the description."""
        return self.module.state_dict()


def build_network(policy: Description) -> Network:
    cls = class_for(policy.network, __name__, "network")
    # Building draws initial weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]), _bounded(sum(w.size for w in policy.weights.values())):
        network = cls(policy)
    network.trainable = [name for name, weight in network.named_parameters() if weight.requires_grad]
    return network.eval().requires_grad_(False)


@contextmanager
def _bounded(saved: int) -> Iterator[None]:
    """Stop a declared network that far outgrows its weights, before its memory is touched."""
    total, builder = 0, threading.get_ident()

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        nonlocal total
        if threading.get_ident() != builder:  # The hook sees every thread's modules.
            return
        total += parameter.numel()
        limits.require(total, saved + limits.SPARE_PARAMETERS, "the size of the declared network")

    with register_module_parameter_registration_hook(count):
        yield


def load_weights(module: torch.nn.Module, weights: dict[str, np.ndarray], unused: tuple[str, ...] = ()) -> None:
    """Load strictly. Only saved weights that start with one of `unused` may be left over."""
    expected = module.state_dict()
    # This constant comes from the config, and not every Ray version saves it.
    constants = {name for name in (*expected, *weights) if name.endswith("log_std_clip_param_const")}
    faults = [f"lacks the weight {name}" for name in expected if name not in weights and name not in constants]
    for name, value in weights.items():
        if name not in expected:
            if not name.startswith(unused) and name not in constants:
                faults.append(f"has the weight {name}, which its network has no place for")
        elif value.shape != expected[name].shape:
            faults.append(f"has {name} with shape {value.shape} instead of {tuple(expected[name].shape)}")
        elif np.isnan(value).any() or (name not in constants and np.isinf(value).any()):
            faults.append(f"has NaN or infinity in {name}, as after training diverged")
    if faults:
        more = f" ({len(faults) - 1} more faults follow)" if len(faults) > 1 else ""
        raise CheckpointError(f"the checkpoint {faults[0]}{more}. Use another checkpoint, or save it again.")
    module.load_state_dict({name: torch.tensor(weights[name]) for name in expected if name in weights}, strict=False)
