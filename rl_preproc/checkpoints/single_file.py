"""Checkpoints of Ray 0.8 to 2.0: one pickle, `checkpoint_N/checkpoint-N`, with Tune's files around it."""

from __future__ import annotations

import json
import math
import re
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Tuple

from rl_preproc.checkpoints import decoding, early_configs, facts, inert, old_policy
from rl_preproc.checkpoints.description import AgentID, Description, Settings
from rl_preproc.checkpoints.early_configs import Release, merged
from rl_preproc.checkpoints.given import Given
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.old_policy import SavedPolicy
from rl_preproc.checkpoints.space_formats import read_space, space_as_dict
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.spaces import flat_width, format_space, leaves
from rl_preproc.storage import Location

METADATA = ".tune_metadata"
_FILE_NAME = re.compile(r"checkpoint-\d+")
_SPEC_FIELDS = ("policy_class", "observation_space", "action_space", "config")
# Until Ray 1.6 no file names the algorithm. Layers, settings and the trial's folder that belong to only one do.
_LAYERS = {
    "DQN": r"advantage_module\.|/hidden_0/",
    "DDPG": r"^policy_model\.|/actor_out/",
    "SAC": r"^action_model\.|log_alpha",
}
_TRAINERS = {
    **{name.upper(): name for name in old_policy.ALGORITHMS},
    **{"A2C": "A3C", "DDPPO": "PPO", "APEX_DDPG": "DDPG", "APEX": "DQN", "TD3": "DDPG"},
    **{name: name for name in ("SIMPLEQ", "R2D2", "QMIX", "MAML", "MBMPO", "DREAMER", "SLATEQ", "RNNSAC")},
}
_SETTINGS = {
    "mixer": "QMIX",
    "inner_adaptation_steps": "MAML",
    "burn_in": "R2D2",
    "actor_hiddens": "DDPG",
    "Q_model": "SAC",
    "policy_model": "SAC",
    "hiddens": "DQN",
    "dueling": "DQN",
    "sgd_minibatch_size": "PPO",
}


def find(folder: Location) -> list[Location]:
    """The single-file checkpoints in a folder."""
    return [folder / entry.base_name for entry in folder.entries() if entry.is_file and is_named(entry.base_name)]


def is_named(name: str) -> bool:
    return _FILE_NAME.fullmatch(name) is not None


def read_metadata(file: Location) -> Settings:
    """What Tune noted beside the file; empty where that was not kept."""
    for metadata in (file.parent / (file.name + METADATA), file.parent / METADATA):
        if metadata.is_file():
            return decoding.load_file(metadata)
    return {}


class SingleFileReader:
    def __init__(self, file: Location, content: Settings, trust: Trust | None, given: Given) -> None:
        self._file, self._trust, self._given = file, trust, given
        worker = content["worker"]
        self._worker: Settings = inert.loads(worker) if isinstance(worker, bytes) else worker
        self.module_ids = [str(name) for name in self._worker["state"]]
        self._keys = dict(zip(self.module_ids, self._worker["state"]))
        if not self.module_ids:
            raise CheckpointError(f"{file} holds no policy. Use another checkpoint of this run.")
        self.default_module: str | None = None
        self.multi_agent = self.module_ids != ["default_policy"]
        self.agent_ids: list[AgentID] = []

    @cached_property
    def _metadata(self) -> Settings:
        return read_metadata(self._file)

    @property
    def _version(self) -> str | None:
        version = self._metadata.get("ray_version")
        return version if isinstance(version, str) else None

    @cached_property
    def _release(self) -> Release:
        """Without a version, the newest release that wrote this layout. The weights' shapes check the rest."""
        if release := early_configs.release_of(self._version):
            return release
        if "policy_config" in self._worker:
            return (2, 0)
        if "policy_specs" in self._worker:
            return (1, 13)
        states = self._worker["state"].values()
        if any(isinstance(state, dict) and "weights" in state for state in states):
            return (1, 5)
        names = [name for state in states if isinstance(state, dict) for name in state]
        return (1, 2) if any("action_out/" in name or "action_model.action_out" in name for name in names) else (1, 4)

    def _params_file(self, name: str) -> Location | None:
        folders = (self._file.parent, self._file.parent.parent)
        return next((folder / name for folder in folders if (folder / name).is_file()), None)

    def _params(self) -> Settings | None:
        if file := self._params_file("params.pkl"):
            return decoding.fields(decoding.load_file(file))
        if file := self._params_file("params.json"):
            with decoding.reading(file):
                return dict(json.loads(decoding.read_bytes(file)))
        return None

    @cached_property
    def _config(self) -> Settings:
        """The trainer's settings, which may be only those that differ from the defaults."""
        whole = self._worker.get("policy_config") or (self._metadata.get("last_result") or {}).get("config")
        if whole:
            self._given.require_same_config(whole)
            return dict(whole)
        params = self._params()
        if params is None and self._given.config is None:
            raise CheckpointError(
                f"{self._file} holds weights but no config, and there is no params.pkl or params.json in its trial's "
                "folder. Put that file back, or pass the settings of the training as config={...} (--config), where "
                f"{{}} means RLlib's defaults.{self._also_lacks_spaces()}"
            )
        return merged(params or {}, self._given.config or {})

    def _also_lacks_spaces(self) -> str:
        is_given = self._given.observation_space is not None and self._given.action_space is not None
        if is_given or "policy_specs" in self._worker:
            return ""
        return " Nor does it hold the spaces: pass observation_space and action_space too."

    def _spec(self, module_id: str) -> Settings:
        """The policy's class, spaces and own settings, of which any may be None."""
        specs = self._worker.get("policy_specs") or (self._config.get("multiagent") or {}).get("policies")
        spec = specs.get(self._keys[module_id]) if isinstance(specs, dict) else None
        if isinstance(spec, Record):
            spec = spec.state or spec.args
        if isinstance(spec, list | tuple):
            return dict(zip(_SPEC_FIELDS, spec))
        return spec if isinstance(spec, dict) else {}

    def _own_config(self, module_id: str) -> Settings:
        return merged(self._config, self._spec(module_id).get("config") or {})

    def _state(self, module_id: str) -> Settings:
        state = self._worker["state"][self._keys[module_id]]
        if isinstance(state, dict) and "weights" in state:
            return state
        if isinstance(state, dict):
            return {"weights": {name: x for name, x in state.items() if name != "_optimizer_variables"}}
        # In eager mode the optimizer's variables follow as one more entry.
        return {"weights": [x for x in state if not isinstance(x, list | dict)]}

    def _is_torch(self, module_id: str) -> bool:
        weights = self._state(module_id)["weights"]
        return isinstance(weights, dict) and not any("/" in name for name in weights)

    def _algorithm(self, module_id: str) -> str | None:
        policy_class = self._spec(module_id).get("policy_class")
        if isinstance(policy_class, Record | type) or (isinstance(policy_class, str) and "<" not in policy_class):
            return old_policy.algorithm_of(policy_class)
        weights = self._state(module_id)["weights"]
        names = list(weights) if isinstance(weights, dict) else []
        trial = self._file.parent.parent.name.upper().replace("TRAINER_", "_")
        trainers = [name for name in _TRAINERS if trial.startswith(name + "_")]
        by_trial = _TRAINERS[max(trainers, key=len)] if trainers else None
        by_setting = next((name for key, name in _SETTINGS.items() if key in self._config), None)
        by_layer = next((name for name, mark in _LAYERS.items() if any(re.search(mark, x) for x in names)), None)
        if by_setting and by_setting not in old_policy.ALGORITHMS:
            return by_setting
        return by_layer or by_trial or by_setting

    def _space(self, module_id: str, name: str) -> Space | None:
        """The env's space, where the files or the user say it."""
        saved = self._spec(module_id).get(name)
        if saved is None or isinstance(saved, str):  # params.json has only its description.
            saved = self._config.get(name)
        if saved is None or isinstance(saved, str):
            saved = getattr(self._given, name)
        if isinstance(saved, Record):
            saved = decoding.fields(saved).get("original_space", saved)
        if isinstance(saved, Space):
            return read_space(space_as_dict(saved))
        if isinstance(saved, dict):
            return old_policy.read_serialized_spaces(saved)[0]
        return None if saved is None else read_space(saved)

    def _spaces(self, module_id: str) -> tuple[Space, Space]:
        spaces = {name: self._space(module_id, name) for name in ("observation_space", "action_space")}
        observations, actions = spaces.values()
        if observations is None or actions is None:
            missing = [name for name, space in spaces.items() if space is None]
            flags = ", ".join("--" + name.replace("_", "-") for name in missing)
            env = self._config.get("env")
            whose = f"the env {env!r}" if isinstance(env, str) else "the env"
            raise CheckpointError(
                f"{self._file} does not hold its spaces, which Ray has saved since 1.6. "
                f"Pass {' and '.join(missing)} ({flags}), as {whose} had them in training."
            )
        return observations, actions

    def _preprocessed(self, raw: Space, config: Settings) -> Space:
        """What RLlib's preprocessor made of the space; the same object where it did nothing."""
        if config.get("_disable_preprocessor_api"):
            return raw
        parts = [leaf.space for leaf in leaves(raw, "obs")]
        is_ram = any(part.shape == (128,) and part.dtype == np.uint8 for part in parts)
        if is_ram and self._release < early_configs.ATARI_RAM_AS_FLOATS:
            raise UnsupportedError("Atari's memory as the observation is not supported before Ray 1.3.")
        if not isinstance(raw, Dict | Tuple | Discrete | MultiDiscrete) and raw.shape not in ((128,), (210, 160, 3)):
            return raw
        one_hot = self._release >= early_configs.ONE_HOT_MULTI_DISCRETE
        widths = [flat_width(x) if one_hot or isinstance(x, Discrete) else math.prod(x.shape or ()) for x in parts]
        return Box(-1.0, 1.0, (sum(widths),), np.float32)

    def _trusted_config(self, trust: Trust, config: Settings) -> Settings:
        """The config, with the user's classes and arguments where params.pkl has them."""
        file = self._params_file("params.pkl")
        if file and not self.multi_agent:
            with suppress(CheckpointError):
                model = trust.load(file.parent, "params").get("model") or {}
                own = {key: model[key] for key in ("custom_model", "custom_model_config") if key in model}
                return merged(config, {"model": own})
        return config

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> Description:
        algorithm = self._algorithm(module_id)
        config = early_configs.with_defaults(self._own_config(module_id), algorithm, self._release)
        saved_filter = self._worker["filters"].get(self._keys[module_id])
        config["observation_filter"] = _filter_name(saved_filter)
        raw, actions = self._spaces(module_id)
        policy = SavedPolicy(
            module_id=module_id,
            algorithm=algorithm,
            is_torch=self._is_torch(module_id),
            ray_version=self._version,
            release=self._release,
            config=config,
            raw_space=raw,
            network_space=self._preprocessed(raw, config),
            action_space=actions,
            state=self._state(module_id),
            saved_filter=lambda: decoding.fields(saved_filter),
            trusted_config=lambda trust: self._trusted_config(trust, config),
        )
        return old_policy.describe(policy, agent_id, self._trust)

    def mapped_module(self, agent_id: AgentID) -> str | None:
        trust, file = self._trust, self._params_file("params.pkl")
        if not trust or not file:
            return None

        def mapping() -> Any:
            function = trust.load(file.parent, "params")["multiagent"]["policy_mapping_fn"]
            takes_episode = self._release >= (1, 5) and function.__code__.co_argcount > 1
            return function if takes_episode else lambda agent, _: function(agent)

        return trust.mapped_module(mapping, agent_id)

    def facts(self) -> dict[str, object]:
        first = self.module_ids[0]
        return facts.learn(
            {
                "algorithm": lambda: self._algorithm(first),
                "ray_version": lambda: self._version,
                "api_stack": lambda: "old",
                "framework": lambda: "torch" if self._is_torch(first) else "tf",
                "env": lambda: self._config["env"],
                "gamma": lambda: self._own_config(first).get("gamma", 0.99),
                "observation_space": lambda: _formatted(self._space(first, "observation_space")),
                "action_space": lambda: _formatted(self._space(first, "action_space")),
            }
        )


def _formatted(space: Space | None) -> str | None:
    return None if space is None else format_space(space)


def _filter_name(saved: object) -> str:
    """The saved filter, and not the config, is what the worker ran."""
    if not isinstance(saved, Record):
        return "NoFilter"
    return saved.label.removeprefix("ray.rllib.utils.filter.")
