from __future__ import annotations

from collections.abc import Collection

import torch
from ray.rllib.models.torch.misc import SlimFC

from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.networks.model_v2 import OldStackNetwork
from rl_preproc.graph.parts import Memory, TensorsByName
from rl_preproc.spaces import flat_width


class _Squash(torch.nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.low_action = torch.nn.Buffer(torch.zeros(size))
        self.action_range = torch.nn.Buffer(torch.zeros(size))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.low_action + self.action_range * torch.sigmoid(2 * x)


class DDPG(OldStackNetwork):
    """DDPG and TD3. Ray no longer ships their model, so its layers are laid out here by their saved names."""

    rllib_names = ("DDPGTorchPolicy",)

    def build(self) -> torch.nn.Module:
        if self.settings["use_state_preprocessor"]:
            raise UnsupportedError("DDPG and TD3 are not supported with use_state_preprocessor=True.")
        observed, actions = flat_width(self.space), flat_width(self.action_space)
        model = torch.nn.Module()
        model.policy_model = self._layers("actor", "action_", "action_out", observed, actions)
        if self.action_space.is_bounded():  # type: ignore[attr-defined]
            model.policy_model.add_module("action_out_squashed", _Squash(actions))
        critics = ["q", "twin_q"] if self.settings["twin_q"] else ["q"]
        for q in critics:
            model.add_module(f"{q}_model", self._layers("critic", f"{q}_hidden_", f"{q}_out", observed + actions, 1))
        self.offers = {"dist_inputs", "q_values", "q_logged"}
        return model

    def _layers(self, role: str, hidden: str, last: str, width: int, outputs: int) -> torch.nn.Sequential:
        layers = torch.nn.Sequential()
        for i, size in enumerate(self.settings[f"{role}_hiddens"]):
            activation = self.settings[f"{role}_hidden_activation"]
            layers.add_module(f"{hidden}{i}", SlimFC(width, size, activation_fn=activation))
            if role == "actor" and self.settings["layer_norm"]:
                layers.add_module(f"LayerNorm_A_{i}", torch.nn.LayerNorm(size))
            width = size
        layers.add_module(last, SlimFC(width, outputs))
        return layers

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        obs = obs.float().flatten(1)
        action = self.module.model.policy_model(obs)
        result = {"dist_inputs": action, "action": action}
        if "q_values" in wanted:
            result["q_values"] = self.q_of(obs, action)[:, None]
        return result

    def q_of(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.module.model.q_model(torch.cat([obs.float().flatten(1), action], 1)).squeeze(1)
