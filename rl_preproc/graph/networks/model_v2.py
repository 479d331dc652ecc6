"""The old stack's default models, built by RLlib's ModelCatalog and presented as an RLModule."""

from __future__ import annotations

import copy
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.catalog import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.models.torch.misc import AppendBiasLayer

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.distributions import Distribution, Gaussian, OldSquashedGaussian
from rl_preproc.graph.networks import Network, load_weights
from rl_preproc.graph.parts import Memory, TensorsByName, flatten
from rl_preproc.spaces import Arrays, flat_width, unbounded


class OldStackModule(TorchRLModule):
    """`policy.module` for an old-stack policy. `model` is its ModelV2."""

    model: Any
    act: Any

    def _forward(self, batch: TensorsByName, **kwargs: object) -> TensorsByName:
        if hasattr(self.model, "get_initial_state") and self.model.get_initial_state():
            raise UnsupportedError("call Policy.predict for a recurrent old-stack policy, or use `module.model`.")
        return {"action_dist_inputs": self.act(batch["obs"], Memory({}), ())["dist_inputs"]}


class _AppendBias(AppendBiasLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # RLlib's layer calls len(), which would fix the batch size in a traced graph.
        return torch.cat([x, self.log_std.expand_as(x)], 1)


class OldStackNetwork(Network):
    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.settings, self.action_space = copy.deepcopy(policy.network.settings), policy.action_space
        self.space = copy.deepcopy(policy.network_space)
        if any(part.is_old_preprocessor for part in policy.observation_steps):
            vars(self.space)["original_space"] = self.settings["raw_space"]
        self.config = {**MODEL_DEFAULTS, **self.settings["model"]}
        self.module = OldStackModule(observation_space=self.space, action_space=self.action_space, model_config={})
        self.module.act = self.forward
        model = self.module.model = self.build()
        load_weights(model, policy.weights)
        for layer in model.modules():
            if type(layer) is AppendBiasLayer:
                layer.__class__ = _AppendBias

    def build(self) -> torch.nn.Module:
        raise NotImplementedError

    def saved_weights(self) -> dict[str, torch.Tensor]:
        return self.module.model.state_dict()

    def tempered(self, logits: torch.Tensor) -> torch.Tensor:
        """RLlib divides the logits by a temperature in place, so it also records them divided."""
        return logits / self.settings["temperature"] if "temperature" in self.settings else logits

    def from_catalog(self, outputs: int | None, **kwargs: object) -> torch.nn.Module:
        return ModelCatalog.get_model_v2(self.space, self.action_space, outputs, self.config, "torch", **kwargs)


class OldActorCritic(OldStackNetwork):
    rllib_names = tuple(f"{name}TorchPolicy" for name in ("PPO", "APPO", "Impala", "MARWIL", "BC", "A3C", "PG"))

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        model = self.module.model
        self.recurrent = self.config["use_lstm"]
        self.needs_prev_action = self.recurrent and self.config["lstm_use_prev_action"]
        self.needs_prev_reward = self.recurrent and self.config["lstm_use_prev_reward"]
        self.offers = {"dist_inputs"}
        if policy.algorithm not in ("BC", "PG"):
            self.offers.add("value")
        heads = (getattr(model, name, None) for name in ("_logits_branch", "logits_layer", "_logits"))
        self.seen: list[torch.Tensor] = []
        if head := next(filter(None, heads), None):
            head.register_forward_pre_hook(lambda _, args: self.seen.append(args[0]))
            self.offers.add("embedding")

    def build(self) -> torch.nn.Module:
        self.distribution = Distribution(self.action_space)
        # The model is given previous actions already one-hot. Left to count their width itself, it arrives
        # at a NumPy integer, which newer versions of torch reject.
        flat = unbounded((flat_width(self.action_space),))
        return ModelCatalog.get_model_v2(self.space, flat, self.distribution.width, self.config, "torch")

    def initial_state(self) -> Arrays:
        if not self.recurrent:
            return {}
        cells = np.zeros(self.config["lstm_cell_size"], np.float32)
        return {"module.h": cells, "module.c": cells}

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        batch, state, lengths = {"obs": obs}, [], None
        if self.recurrent:
            state = [memory.state[key] for key in self.initial_state()]
            lengths = torch.ones_like(state[0][:, 0]).long()
        if self.needs_prev_action:
            batch["prev_actions"] = flatten(self.action_space, "action", memory.prev_action)
        if self.needs_prev_reward:
            batch["prev_rewards"] = self._clipped(memory.prev_reward)
        logits, state = self.module.model(batch, state, lengths)
        memory.next_state |= dict(zip(self.initial_state(), state))
        result = {"dist_inputs": self.tempered(logits)}
        if self.seen:
            result["embedding"] = self.seen.pop().flatten(1)
        if "value" in wanted:
            result["value"] = self.module.model.value_function()
        return result

    def _clipped(self, reward: torch.Tensor) -> torch.Tensor:
        limit = self.settings.get("clip_rewards")
        if limit is True:
            return reward.sign()
        return reward.clamp(-limit, limit) if limit else reward


class OldDQN(OldStackNetwork):
    rllib_names = ("DQNTorchPolicy",)

    def build(self) -> torch.nn.Module:
        from ray.rllib.algorithms.dqn.dqn_torch_model import DQNTorchModel

        settings = self.settings
        if settings["noisy"] or self.config["use_lstm"]:
            raise UnsupportedError("old-stack DQN is not supported with noisy=True or use_lstm=True.")
        temperature = settings.get("categorical_distribution_temperature", 1.0)
        self.distribution = Distribution(self.action_space, temperature=temperature)
        self.offers = {"dist_inputs", "q_values"}
        self.config["no_final_linear"] |= bool(settings["hiddens"])
        return self.from_catalog(
            [256, *self.config["fcnet_hiddens"]][-1] if settings["hiddens"] else self.distribution.width,
            model_interface=DQNTorchModel,
            q_hiddens=settings["hiddens"],
            add_layer_norm=settings["layer_norm"],
            **{key: settings[key] for key in ("dueling", "num_atoms", "v_min", "v_max")},
        )

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values

        q = compute_q_values(SimpleNamespace(config=self.settings), self.module.model, {"obs": obs})[0]
        return {"dist_inputs": self.tempered(q), "q_values": q}


class OldSAC(OldStackNetwork):
    rllib_names = ("SACTorchPolicy", "CQLTorchPolicy")

    def build(self) -> torch.nn.Module:
        from ray.rllib.algorithms.sac.sac_torch_model import SACTorchModel

        settings = self.settings
        if settings.get("_use_beta_distribution") or self.config["use_lstm"]:
            raise UnsupportedError("old-stack SAC is not supported with _use_beta_distribution or use_lstm.")
        box = OldSquashedGaussian if settings["normalize_actions"] else Gaussian
        self.distribution = Distribution(self.action_space, box)
        self.offers = {"dist_inputs"}
        return self.from_catalog(
            None,
            default_model=SACTorchModel,
            twin_q=settings["twin_q"],
            **{key: {**self.config, **settings[key]} for key in ("policy_model_config", "q_model_config")},
        )

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        features, _ = self.module.model({"obs": obs}, [], None)
        return {"dist_inputs": self.tempered(self.module.model.get_action_model_outputs(features)[0])}
