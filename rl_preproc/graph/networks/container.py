"""One member of a user's own MultiRLModule, run through that container as RLlib's env runner does."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Space

from rl_preproc.checkpoints.components import CONTAINER
from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.graph.networks.user_code import UserModule, load_module_weights, require_torch
from rl_preproc.graph.parts import TensorsByName, narrowed
from rl_preproc.spaces import examples, nest

_ROWS = 3


class ContainerMember(UserModule):
    rllib_names = (CONTAINER,)
    may_mix_rows = True
    container: Any

    def build_module(self, policy: Description) -> None:
        code = policy.network.code
        assert code
        self.module_id = policy.module_id
        container = code.cls(*code.args, **code.kwargs)
        vars(self)["container"] = container  # Not a submodule, even where it is a torch module: its parts are.
        if self.module_id not in container:
            raise CheckpointError(f"{self.label} builds no module {self.module_id!r}; it has {list(container.keys())}.")
        self.module = container[self.module_id]
        require_torch(self.module, type(self.module).__name__)
        parts = container.get_checkpointable_components()
        self.by_name = {name: part for name, part in parts if isinstance(part, torch.nn.Module)}
        for name, part in self.by_name.items():
            prefix = f"{name}/"
            weights = {key.removeprefix(prefix): x for key, x in policy.weights.items() if key.startswith(prefix)}
            load_module_weights(part, weights)
        own = _own_layers(container, list(self.by_name.values()))
        if code.state:
            container.set_state(code.state)
        elif own:
            raise UnsupportedError(
                f"{self.label} keeps weights in {next(iter(own))!r}, outside its modules, and RLlib did not save "
                "them. Train with that part as an RLModule among its rl_module_specs."
            )
        self.has_own_weights = bool(own)
        self.parts = torch.nn.ModuleList([*self.by_name.values(), *own.values()]).eval()
        self._require_independent_agents(policy.network_space)

    def has_critic(self, policy: Description) -> bool:
        # RLlib computes values past the container for advantages, and through it for the loss, so there are two.
        return False

    def infer(self, batch: TensorsByName) -> TensorsByName:
        return self.container.forward_inference({self.module_id: batch})[self.module_id]

    def explore(self, batch: TensorsByName) -> TensorsByName:
        return self.container.forward_exploration({self.module_id: batch})[self.module_id]

    def saved_weights(self) -> dict[str, torch.Tensor]:
        if self.has_own_weights:
            raise UnsupportedError(
                f"{self.label} saves weights in a form of its own, so trained ones cannot be put back into a policy. "
                "Keep the layer's state_dict instead."
            )
        return {f"{name}/{key}": x for name, part in self.by_name.items() for key, x in part.state_dict().items()}

    def _require_independent_agents(self, space: Space) -> None:
        """A row is one agent's step, so its outputs must be the same whoever else acts in that step."""
        own = {self.module_id: space}
        groups = [own]
        everyone = dict(own)
        for other, module in self.container.items():
            if other != self.module_id:
                # A module behind a shared encoder may declare that encoder's output as its space.
                groups += [{other: module.observation_space, **own}, {other: space, **own}]
                everyone[other] = module.observation_space
        groups += [everyone, dict.fromkeys(everyone, space), own]
        alone, *others = [self._try(group) for group in groups]
        answers = [answer for answer in others if answer is not None]
        if answers and (alone is None or not all(_same(alone, answer) for answer in answers)):
            raise UnsupportedError(
                f"in {self.label}, what module {self.module_id!r} does depends on the other agents' rows or on chance, "
                "which is not supported: each row is computed alone. Train with what agents share in their "
                "observations."
            )

    def _try(self, spaces: dict[str, Space]) -> list[torch.Tensor] | None:
        """This module's outputs beside these others, or None where the container cannot take them together."""
        try:
            batch = {name: _example(self.container[name], space, name) for name, space in spaces.items()}
            found = self.container.forward_inference(batch)[self.module_id]
        except Exception:
            return None
        return tree.flatten({key: found[key] for key in ("actions", "action_dist_inputs", "state_out") if key in found})


def _example(module: Any, space: Space, name: str) -> TensorsByName:
    rows = examples(space, "obs", _ROWS, np.random.default_rng(list(name.encode())))
    obs = narrowed(nest(space, "obs", {leaf: torch.tensor(x) for leaf, x in rows.items()}))
    if not module.is_stateful():
        return {"obs": obs}
    state = tree.map_structure(lambda x: torch.stack([torch.as_tensor(x).float()] * _ROWS), module.get_initial_state())
    return {"obs": tree.map_structure(lambda x: x.unsqueeze(1), obs), "state_in": state}


def _same(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-5, 1e-5, equal_nan=True) for a, b in pairs)


def _own_layers(container: Any, members: list[torch.nn.Module]) -> dict[str, torch.nn.Module]:
    """The container's attributes that hold weights which none of its members has."""
    known = {id(weight) for member in members for weight in member.parameters()}
    own = {}
    for path, value in tree.flatten_with_path({key: x for key, x in vars(container).items() if key != "model_config"}):
        layer = torch.nn.ParameterList([value]) if isinstance(value, torch.nn.Parameter) else value
        if isinstance(layer, torch.nn.Module) and any(id(weight) not in known for weight in layer.parameters()):
            own[".".join(map(str, path))] = layer
    return own
