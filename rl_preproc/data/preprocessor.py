"""`PolicyPreprocessor`: a policy as a Ray Data preprocessor."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import ray
from ray.data import Preprocessor

from rl_preproc.checkpoints import decoding
from rl_preproc.cluster.broadcast import Broadcast
from rl_preproc.data import ray_stage
from rl_preproc.defaults import GPU_SHARE
from rl_preproc.errors import UnsupportedError
from rl_preproc.policy.agents import Agents
from rl_preproc.policy.policy import Policy
from rl_preproc.storage import Location
from rl_preproc.tables import batches
from rl_preproc.tables.columns import ColumnOptions
from rl_preproc.tables.stage import Stage

FORMAT_VERSION = 1
_SETTINGS = "preprocessor.json"


class PolicyPreprocessor(Preprocessor):
    """Adds a policy's outputs to a table as new columns. The other columns pass through.

    Example:
        >>> pre = PolicyPreprocessor("runs/ppo/checkpoint_000003", outputs=["action", "value"])
        >>> pre.transform(ray.data.read_parquet("logs")).write_parquet("features")

    Args:
        policy: A `Policy`, a source that `Policy.from_checkpoint` takes, or a dict of either by agent id.
        obs_column: The column of raw observations, or a list of scalar columns in order.
        outputs: Names from `Policy.available_outputs`.
        prefix: What each new column's name starts with.
        episode_column: Episode ids, for a policy with memory.
        step_column: 0, 1, 2, ... within each episode, for a policy with memory.
        action_column: The logged action, as the env received it.
        reward_column: The reward that followed that action.
        agent_column: Agent ids, which route each row to its agent's policy.
        seed: Fixes the draws of `sampled_action`.
        raw_actions: The logged actions are the network's own, before unsquashing, as in RLlib's recordings.
        on_bad_rows: "error", or "null" to give null outputs to rows that have no valid input.
        num_gpus: The share of a GPU that each worker takes, for a policy on "cuda".
        **loading: Further arguments of `Policy.from_checkpoint`, where `policy` is a source.
    """

    _is_fittable = False

    def __init__(
        self,
        policy: Any,
        obs_column: str | Sequence[str] = "obs",
        outputs: str | Sequence[str] = ("action",),
        prefix: str = "policy_",
        episode_column: str | None = None,
        step_column: str | None = None,
        action_column: str | None = None,
        reward_column: str | None = None,
        agent_column: str | None = None,
        seed: int = 0,
        *,
        raw_actions: bool = False,
        on_bad_rows: str = "error",
        num_gpus: float = GPU_SHARE,
        **loading: Any,
    ) -> None:
        super().__init__()
        self.settings = ColumnOptions(
            obs_column,
            outputs,
            prefix,
            episode_column,
            step_column,
            action_column,
            reward_column,
            agent_column,
            seed,
            raw_actions,
            on_bad_rows,
        )
        self.policies = Agents(policy, loading).routed(by_agent=agent_column is not None)
        self.num_gpus = num_gpus if any(one.device != "cpu" for one in self.policies.values()) else 0
        self.broadcast = Broadcast(Stage.of(self.policies, self.settings))

    @property
    def policy(self) -> Any:
        """The `Policy`, or a dict of them by agent id as text."""
        return self.policies.get(None) or self.policies

    def get_input_columns(self) -> list[str]:
        return self.settings.inputs

    def get_output_columns(self) -> list[str]:
        return self.settings.added

    def _transform(
        self,
        ds: ray.data.Dataset,
        batch_size: int | None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: Any = None,
    ) -> ray.data.Dataset:
        options = {"batch_size": batch_size, "num_cpus": num_cpus, "memory": memory, "concurrency": concurrency}
        return ray_stage.plan(ds, self.broadcast, self.num_gpus, **options)

    def _transform_batch(self, data: Any) -> Any:
        return batches.apply(self.broadcast.value, data)

    def _transform_arrow(self, table: Any) -> Any:
        return self.broadcast.value(table)

    def save(self, folder: Any) -> None:
        """Store the policy with its column settings, as in a Train checkpoint's folder. No pickle, no code."""
        root = Location.of(folder)
        for index, policy in enumerate(self.policies.values()):
            policy.save(root / f"policy_{index}")
        settings = dataclasses.asdict(self.settings)
        content = {"format_version": FORMAT_VERSION, "agents": list(self.policies), "settings": settings}
        (root / _SETTINGS).replace(json.dumps(content, indent=1).encode())

    @classmethod
    def load(cls, folder: Any, device: str = "cpu") -> PolicyPreprocessor:
        """Open what `save` wrote, from a path, a URI or a Ray Train `Checkpoint`."""
        root = Location.of(folder)
        with decoding.reading(root / _SETTINGS):
            content = json.loads(decoding.read_bytes(root / _SETTINGS))
            if content["format_version"] > FORMAT_VERSION:
                raise UnsupportedError(f"{root} was written by a later release. Upgrade rl-preproc.")
            policies = {
                agent: Policy.from_checkpoint(root / f"policy_{index}", device=device)
                for index, agent in enumerate(content["agents"])
            }
            return cls(policies.get(None) or policies, **content["settings"])

    def __repr__(self) -> str:
        return f"PolicyPreprocessor({self.policy!r}, {self.settings.inputs} -> {self.settings.added})"
