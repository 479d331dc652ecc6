"""The old stack's models, built by RLlib's ModelCatalog and presented as an RLModule."""

from __future__ import annotations

import copy
from collections.abc import Collection
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete, Space
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.catalog import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.models.torch.misc import AppendBiasLayer

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.distributions import Distribution, Gaussian, OldSquashedGaussian
from rl_preproc.graph.networks import Network, load_weights
from rl_preproc.graph.parts import Memory, TensorsByName, flatten, narrowed
from rl_preproc.graph.views import ACTIONS, OBS, REWARDS, ModelInput, Views
from rl_preproc.spaces import Arrays, children, flat_width, leaves, nest, unbounded, unnest

# Curiosity hangs its own networks on the model. They only add to the reward in training.
_EXPLORATION_WEIGHTS = ("_curiosity_",)


class OldStackModule(TorchRLModule):
    """`policy.module` for an old-stack policy. `model` is its ModelV2."""

    model: Any
    act: Any
    has_memory = False

    def _forward(self, batch: TensorsByName, **kwargs: object) -> TensorsByName:
        if self.has_memory:
            raise UnsupportedError("call Policy.predict for a recurrent old-stack policy, or use `module.model`.")
        return {"action_dist_inputs": self.act(batch["obs"], Memory({}), ())["dist_inputs"]}


class _AppendBias(AppendBiasLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # RLlib's layer calls len(), which would fix the batch size in a traced graph.
        return torch.cat([x, self.log_std.expand_as(x)], 1)


class _PlainWidth:
    """Counts `num_outputs` as a Python integer. RLlib's LSTM arrives at a NumPy one, which newer torch rejects."""

    @property
    def num_outputs(self) -> int | None:
        return vars(self)["num_outputs"]

    @num_outputs.setter
    def num_outputs(self, width: int | None) -> None:
        vars(self)["num_outputs"] = None if width is None else int(width)


def _with_plain_sizes(space: Space) -> Space:
    """Models that were written for gym pass `n` to layers that take only Python's integers."""
    space = copy.deepcopy(space)
    for leaf in leaves(space, ""):
        if isinstance(leaf.space, Discrete):
            vars(leaf.space)["n"] = int(leaf.space.n)
    return space


class OldStackNetwork(Network):
    views: Views | None = None  # For attention and for a user's model, which may read any earlier step.

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.settings, self.action_space = copy.deepcopy(policy.network.settings), policy.action_space
        self.space = _with_plain_sizes(policy.network_space)
        if any(part.is_old_preprocessor for part in policy.observation_steps):
            vars(self.space)["original_space"] = _with_plain_sizes(self.settings["raw_space"])
        if code := policy.network.code:
            self.may_mix_rows = True
            for key, custom in copy.deepcopy(code.kwargs).items():
                self.settings[key] |= custom
        self.config = {**copy.deepcopy(MODEL_DEFAULTS), **self.settings["model"]}
        self.is_custom = bool(self.config["custom_model"])
        self.module = OldStackModule(observation_space=self.space, action_space=self.action_space, model_config={})
        self.module.act = self.forward
        model = self.module.model = self.build().eval()
        load_weights(model, policy.weights, _EXPLORATION_WEIGHTS)
        for layer in model.modules():
            if type(layer) is AppendBiasLayer:
                layer.__class__ = _AppendBias
        if self.is_custom or self.config["use_attention"]:
            self._find_views()
        self.module.has_memory = bool(self.initial_state() or self.needs_prev_action or self.needs_prev_reward)

    def _find_views(self) -> None:
        """Run the model on blank rows, as RLlib does, to see which inputs it reads."""
        views = self.views = Views(self.module.model, self.space, self.action_space, self.settings)
        memory = Memory({key: torch.tensor(np.stack([x, x])) for key, x in views.initial_state().items()})
        memory.prev_action, memory.prev_reward = views.blank(ACTIONS, 2), torch.zeros(2)
        batch = self.model_input(nest(self.space, "obs", views.blank(OBS, 2)), memory)
        self.call_model(batch, memory)
        views.keep(batch.read)
        self.needs_prev_action, self.needs_prev_reward = views.reads(ACTIONS), views.reads(REWARDS)

    def initial_state(self) -> Arrays:
        return self.views.initial_state() if self.views else {}

    def model_input(self, obs: Any, memory: Memory) -> ModelInput:
        if not self.views:
            return ModelInput({"obs": narrowed(obs) if self.may_mix_rows else obs}, (), set())
        newest = {OBS: unnest(self.space, "obs", narrowed(obs))}
        if self.views.reads(ACTIONS):
            newest[ACTIONS] = narrowed(memory.prev_action)
        if self.views.reads(REWARDS):
            newest[REWARDS] = {"reward": self.clipped(memory.prev_reward)}
        return self.views.model_input(newest, memory, self._joined)

    def _joined(self, column: str, values: TensorsByName) -> Any:
        """A column's leaves in the form that the model takes."""
        if column == OBS:
            return nest(self.space, "obs", values)
        if column != ACTIONS:
            return next(iter(values.values()))
        if not self.is_custom:
            return flatten(self.action_space, "action", values)
        if children(self.action_space) is None or self.settings["nested_actions"]:
            return nest(self.action_space, "action", values)
        parts = [values[leaf.name].unsqueeze(-1).flatten(1) for leaf in leaves(self.action_space, "action")]
        return narrowed(torch.cat(parts, 1))

    def call_model(self, batch: ModelInput, memory: Memory) -> torch.Tensor:
        assert self.views
        state = [batch[name] for name in self.views.states]
        lengths = None
        if state:
            lengths = batch["seq_lens"] = torch.ones_like(state[0].unsqueeze(-1).flatten(1)[:, 0]).long()
        output, state = self.module.model(batch, state, lengths)
        self.views.remember(state, memory)
        return output

    def clipped(self, reward: torch.Tensor) -> torch.Tensor:
        limit = self.settings.get("clip_rewards")
        if limit is True:
            return reward.sign()
        return reward.clamp(-limit, limit) if limit else reward

    def refuse_state(self, model: Any) -> None:
        if model.get_initial_state():
            raise UnsupportedError("a recurrent custom model is supported only for PPO and its kin, not DQN or SAC.")

    def build(self) -> torch.nn.Module:
        raise NotImplementedError

    def saved_weights(self) -> dict[str, torch.Tensor]:
        return self.module.model.state_dict()

    def tempered(self, logits: torch.Tensor) -> torch.Tensor:
        """RLlib divides the logits by a temperature in place, so it also records them divided."""
        return logits / self.settings["temperature"] if "temperature" in self.settings else logits

    def from_catalog(self, outputs: int | None, **kwargs: object) -> torch.nn.Module:
        config, actions = self.config, _with_plain_sizes(self.action_space)
        cls = config["custom_model"]
        if config.get("named_by_path"):  # RLlib wraps such a class in nothing, and gives it only its own options.
            options = {key: x for key, x in kwargs.items() if key not in ("name", "model_interface", "default_model")}
            options |= config["custom_model_config"]
            name = kwargs.get("name", "default_model")
            return cls(obs_space=self.space, action_space=actions, num_outputs=outputs, model_config=options, name=name)
        if cls and config["use_lstm"]:
            config = {**config, "custom_model": type(cls.__name__, (_PlainWidth, cls), {})}
        return ModelCatalog.get_model_v2(self.space, actions, outputs, config, "torch", **kwargs)


class OldActorCritic(OldStackNetwork):
    rllib_names = tuple(f"{name}TorchPolicy" for name in ("PPO", "APPO", "Impala", "MARWIL", "BC", "A3C", "PG"))

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        model = self.module.model
        if self.has_default_lstm:
            self.needs_prev_action = self.config["lstm_use_prev_action"]
            self.needs_prev_reward = self.config["lstm_use_prev_reward"]
        self.offers = {"dist_inputs"}
        if policy.algorithm not in ("BC", "PG"):
            self.offers.add("value")
        heads = (getattr(model, name, None) for name in ("_logits_branch", "logits_layer", "_logits"))
        self.seen: list[torch.Tensor] = []
        # In a user's model, a layer of one of these names may be anything.
        is_wrapped = self.config["use_lstm"] or self.config["use_attention"]
        if (is_wrapped or not self.is_custom) and (head := next(filter(None, heads), None)):
            head.register_forward_pre_hook(lambda _, args: self.seen.append(args[0]))
            self.offers.add("embedding")

    @property
    def has_default_lstm(self) -> bool:
        return self.config["use_lstm"] and not self.is_custom

    def build(self) -> torch.nn.Module:
        self.distribution = Distribution(self.action_space)
        if self.is_custom:
            return self.from_catalog(self.distribution.width)
        # The model is given previous actions already one-hot. Left to count their width itself, it arrives
        # at a NumPy integer, which newer versions of torch reject.
        flat = unbounded((flat_width(self.action_space),))
        return ModelCatalog.get_model_v2(self.space, flat, self.distribution.width, self.config, "torch")

    def initial_state(self) -> Arrays:
        if not self.has_default_lstm:
            return super().initial_state()
        cells = np.zeros(self.config["lstm_cell_size"], np.float32)
        return {"module.h": cells, "module.c": cells}

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        if self.views:
            logits = self.call_model(self.model_input(obs, memory), memory)
        else:
            logits = self._call_default_model(obs, memory)
        result = {"dist_inputs": self.tempered(logits)}
        if self.seen:
            result["embedding"] = self.seen.pop().flatten(1)
        if "value" in wanted:
            result["value"] = self.module.model.value_function().reshape(-1)
        return result

    def _call_default_model(self, obs: torch.Tensor, memory: Memory) -> torch.Tensor:
        batch, state, lengths = {"obs": obs}, [], None
        if self.has_default_lstm:
            state = [memory.state[key] for key in self.initial_state()]
            lengths = torch.ones_like(state[0][:, 0]).long()
        if self.needs_prev_action:
            batch["prev_actions"] = flatten(self.action_space, "action", memory.prev_action)
        if self.needs_prev_reward:
            batch["prev_rewards"] = self.clipped(memory.prev_reward)
        logits, state = self.module.model(batch, state, lengths)
        memory.next_state |= dict(zip(self.initial_state(), state))
        return logits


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
        model = self.from_catalog(
            [256, *self.config["fcnet_hiddens"]][-1] if settings["hiddens"] else self.distribution.width,
            model_interface=DQNTorchModel,
            name="q_func",
            use_noisy=False,
            sigma0=0.5,  # Only noisy layers use it, but a user's model may require the argument.
            q_hiddens=settings["hiddens"],
            add_layer_norm=settings["layer_norm"],
            **{key: settings[key] for key in ("dueling", "num_atoms", "v_min", "v_max")},
        )
        self.refuse_state(model)
        return model

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        from ray.rllib.algorithms.dqn.dqn_torch_policy import compute_q_values

        batch = self.model_input(obs, memory)
        q = compute_q_values(SimpleNamespace(config=self.settings), self.module.model, batch)[0]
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
        model = self.from_catalog(
            None,
            default_model=SACTorchModel,
            twin_q=settings["twin_q"],
            **{key: {**self.config, **settings[key]} for key in ("policy_model_config", "q_model_config")},
        )
        self.refuse_state(model)
        self.refuse_state(model.action_model)
        return model

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        features, _ = self.module.model(self.model_input(obs, memory), [], None)
        return {"dist_inputs": self.tempered(self.module.model.get_action_model_outputs(features)[0])}
