"""Checkpoints of RLlib's old API stack: a `policy_state` file for each policy."""

from __future__ import annotations

import json

from gymnasium.spaces import Box, Space

from rl_preproc.checkpoints import audit, decoding, known_settings, old_connectors, old_models
from rl_preproc.checkpoints.description import (
    OLD_PREPROCESSOR,
    AgentID,
    Description,
    Part,
    Settings,
    read_env,
    read_filter,
    read_weights,
)
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.model_configs import read_model_config
from rl_preproc.checkpoints.old_connectors import Connectors
from rl_preproc.checkpoints.space_formats import read_space
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.spaces import format_space
from rl_preproc.storage import Location


class OldStackReader:
    def __init__(self, folder: Location, trust: Trust | None) -> None:
        self._trust = trust
        self._root: Location | None = folder
        self.default_module = None
        if decoding.find(folder, "policy_state"):
            self.default_module = folder.name
            self._root = folder.parent.parent if folder.parent.name == "policies" else None
        folders = (self._root / "policies").folders() if self._root else [folder]
        self._policies = {sub.name: sub for sub in folders if sub.name[0] != "."}
        if not self._policies:
            raise CheckpointError(f"{folder / 'policies'} is empty. Copy the whole checkpoint folder.")
        self.module_ids = list(self._policies)
        self.multi_agent = self._root is not None and self.module_ids != ["default_policy"]
        self.agent_ids: list[AgentID] = []

    def mapped_module(self, agent_id: AgentID) -> str | None:
        trust, root = self._trust, self._root
        if not trust or not root:
            return None
        return trust.mapped_module(lambda: trust.load(root, "algorithm_state")["worker"]["policy_mapping_fn"], agent_id)

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> Description:
        folder = self._policies[module_id]
        state = decoding.load(folder, "policy_state")
        spec = state["policy_spec"]
        config = decoding.fields(spec["config"])
        policy_class = spec["policy_class"]
        name = policy_class.label if isinstance(policy_class, Record) else policy_class
        if config.get("framework", config.get("framework_str")) != "torch":
            raise UnsupportedError(f"{name} is a TensorFlow policy; only torch checkpoints are supported.")
        seen = spec["observation_space"]
        network_space = read_space(seen["space"])
        raw = read_space(seen["original_space"]["space"]) if "original_space" in seen else network_space
        action_space = read_space(spec["action_space"]["space"])
        metadata = folder / "rllib_checkpoint.json"
        version = json.loads(metadata.read()).get("ray_version") if metadata.is_file() else None
        self._audit(config, version)
        flattened = raw is not network_space
        connectors = old_connectors.read_connectors(state, config, flattened)
        steps = _preprocessor(connectors, raw, flattened) + self._filter(module_id, config, connectors)
        weights = read_weights(state["weights"], folder / "policy_state")
        network = old_models.read_network(
            name,
            config,
            module_id=module_id,
            connectors=connectors,
            raw_space=raw,
            network_space=network_space,
            action_space=action_space,
            weights=weights,
            trust=self._trust,
            trusted_config=lambda trust: trust.load(folder, "policy_state")["policy_spec"]["config"],
        )
        return Description(
            algorithm=name.removesuffix("TorchPolicy"),
            ray_version=version,
            api_stack="old",
            **read_env(config),
            module_id=module_id,
            agent_id=agent_id,
            observation_space=raw,
            observation_steps=steps,
            network_space=network_space,
            network=network,
            weights=weights,
            action_steps=[],
            action_space=action_space,
            unsquash=old_connectors.NORMALIZE in connectors,
            clip=old_connectors.CLIP in connectors,
        )

    def _audit(self, config: Settings, version: str | None) -> None:
        for role in ("env_runner_cls", "sample_collector"):
            audit.require_stock_class(role, config.get(role), self._trust)
        if config.get("observation_fn") is not None:
            raise UnsupportedError(
                "observation_fn is not supported: it rewrites observations with code that sees the whole env. "
                "Train with that step in the env."
            )
        audit.require_known("algorithm", config, known_settings.ALGORITHM, version)
        audit.require_known("model", read_model_config(config.get("model")), known_settings.MODEL, version)

    def _filter(self, module_id: str, config: Settings, connectors: Connectors) -> list[Part]:
        kind = config.get("observation_filter", "NoFilter")
        if kind not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
            raise UnsupportedError(f"observation_filter={decoding.to_json_types(kind)} is not supported.")
        name = next((name for name in old_connectors.FILTERS if name in connectors), None)
        if name is None:
            return []
        saved = connectors[name]
        if saved is None:  # With connectors off, the filter lies in the algorithm's state.
            if self._root is None:
                raise CheckpointError("this policy's filter lies in its algorithm's checkpoint; pass that folder.")
            saved = decoding.fields(decoding.load(self._root, "algorithm_state")["worker"]["filters"][module_id])
        return [read_filter(saved, saved["demean"], saved["destd"], saved["clip"])]


def _preprocessor(connectors: Connectors, raw: Space, flattened: bool) -> list[Part]:
    """RLlib's worker decides whether the policy's space is flattened, and its config whether observations are."""
    if old_connectors.PREPROCESS in connectors:
        taken_for_atari = raw.shape in ((128,), (210, 160, 3))
        return [Part(OLD_PREPROCESSOR)] if flattened or taken_for_atari else []
    if flattened and not isinstance(raw, Box):
        raise UnsupportedError(
            f"the policy takes {format_space(raw)} flattened, but was saved without {old_connectors.PREPROCESS}, "
            "so it is unknown what flattened it. Train with RLlib's default preprocessor_pref and is_atari."
        )
    return []
