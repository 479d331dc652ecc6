"""Checkpoints of RLlib's old API stack: a `policy_state` file for each policy."""

from __future__ import annotations

import functools
import json

from gymnasium.spaces import Space

from rl_preproc.checkpoints import decoding, early_configs, facts, old_policy
from rl_preproc.checkpoints.description import AgentID, Description, Settings
from rl_preproc.checkpoints.given import Given
from rl_preproc.checkpoints.old_policy import SavedPolicy
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError
from rl_preproc.spaces import format_space
from rl_preproc.storage import Location

_NIGHTLY = (2, 7)  # An unnumbered build may be as early as this, which only adds weights that it lacks.


class OldStackReader:
    def __init__(self, folder: Location, trust: Trust | None, given: Given | None = None) -> None:
        self._trust, self._given = trust, given or Given()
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
        spec = self._spec(module_id, state)
        config = decoding.fields(spec["config"])
        self._given.require_same_config(config)
        raw, seen = old_policy.read_serialized_spaces(spec["observation_space"])
        version = self._version(folder)
        policy = SavedPolicy(
            module_id=module_id,
            algorithm=old_policy.algorithm_of(spec["policy_class"]),
            is_torch=_framework(config) == "torch",
            ray_version=version,
            release=max(early_configs.release_of(version) or _NIGHTLY, old_policy.FIRST_FOLDERS),
            config=config,
            raw_space=raw,
            network_space=seen,
            action_space=_action_space(spec),
            state=state,
            saved_filter=lambda: self._saved_filter(module_id),
            trusted_config=lambda trust: decoding.fields(trust.load(folder, "policy_state")["policy_spec"]["config"]),
        )
        return old_policy.describe(policy, agent_id, self._trust)

    def _spec(self, module_id: str, state: Settings) -> Settings:
        if "policy_spec" not in state:
            raise CheckpointError(
                f"{self._policies[module_id]} holds a policy's weights without its class, config and spaces. "
                "Pass a checkpoint that `algo.save()` wrote."
            )
        return state["policy_spec"]

    def _version(self, folder: Location) -> str | None:
        metadata = folder / "rllib_checkpoint.json"
        return json.loads(metadata.read()).get("ray_version") if metadata.is_file() else None

    def _saved_filter(self, module_id: str) -> Settings:
        if self._root is None:
            raise CheckpointError("this policy's filter lies in its algorithm's checkpoint; pass that folder.")
        return decoding.fields(decoding.load(self._root, "algorithm_state")["worker"]["filters"][module_id])

    def facts(self) -> dict[str, object]:
        folder = self._policies[self.default_module or self.module_ids[0]]
        spec = functools.cache(lambda: decoding.load(folder, "policy_state")["policy_spec"])
        config = functools.cache(lambda: decoding.fields(spec()["config"]))
        observations = functools.cache(lambda: old_policy.read_serialized_spaces(spec()["observation_space"])[0])
        return facts.learn(
            {
                "algorithm": lambda: old_policy.algorithm_of(spec()["policy_class"]),
                "ray_version": lambda: self._version(folder),
                "api_stack": lambda: "old",
                "framework": lambda: _framework(config()),
                "env": lambda: config()["env"],
                "gamma": lambda: config()["gamma"],
                "observation_space": lambda: format_space(observations()),
                "action_space": lambda: format_space(_action_space(spec())),
            }
        )


def _framework(config: Settings) -> str | None:
    return config.get("framework", config.get("framework_str"))


def _action_space(spec: Settings) -> Space:
    return old_policy.read_serialized_spaces(spec["action_space"])[1]
