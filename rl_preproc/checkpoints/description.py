"""Everything that makes up one policy, as plain data, whichever format it came from."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Space

from rl_preproc.checkpoints import decoding, user_files
from rl_preproc.errors import CheckpointError

AgentID = str | int
Settings = dict[str, Any]  # As a checkpoint holds them, so each value's type is known only where it is read.

MEAN_STD_FILTER = "MeanStdFilter"
OLD_PREPROCESSOR = "ObsPreprocessor"
TORCH_MODULE = "torch.nn.Module"
RECTIFIED_VALUE = "RectifiedValueActorCritic"
SAC_ACTOR = "SACActor"
CLIP_RAW_ACTION = "ClipBeforeUnsquash"


@dataclass(frozen=True, repr=False, eq=False)
class UserCode:
    """A user's class. `cls` and its arguments are there only when the checkpoint was trusted."""

    label: str
    digest: str  # Of its saved files and its source.
    cls: Any = None
    args: tuple[object, ...] = ()
    kwargs: dict[str, object] = field(default_factory=dict)
    state: object = None

    def __reduce__(self) -> tuple[object, ...]:
        return user_files.unship, (self.label, user_files.ship(self.cls, vars(self)), UserCode)


@dataclass(frozen=True, repr=False, eq=False)
class Part:
    """A network or a connector: RLlib's class name for it, and what it was built with."""

    name: str
    settings: Settings = field(default_factory=dict)
    code: UserCode | None = None

    @property
    def is_filter(self) -> bool:
        return self.name == MEAN_STD_FILTER

    @property
    def is_old_preprocessor(self) -> bool:
        """Whether it is the old stack's flattening of observations."""
        return self.name == OLD_PREPROCESSOR

    @property
    def is_torch_module(self) -> bool:
        """Whether it is the network of `Policy.from_torch`, which RLlib has never seen."""
        return self.name == TORCH_MODULE

    def with_dict_order(self, order: str) -> Part:
        return replace(self, settings={**self.settings, "dict_order": order})


@dataclass(frozen=True, repr=False, eq=False)
class Description:
    algorithm: str | None
    ray_version: str | None
    api_stack: str
    env_id: str | None
    env_config: Settings | None  # None where it is not known in full.
    module_id: str
    agent_id: AgentID | None
    observation_space: Space
    observation_steps: list[Part]
    network_space: Space
    network: Part
    weights: dict[str, np.ndarray]
    action_steps: list[Part]
    action_space: Space
    unsquash: bool | None  # None where the files do not say.
    clip: bool
    # The fields below are never saved.
    unsaved_step: str | None = None  # A setting that may have changed observations in training only.
    float16_actions: tuple[str, ...] = ()  # In a graph's copy, the leaves that were float16 before it widened them.

    @property
    def user_code(self) -> list[UserCode]:
        parts = [*self.observation_steps, self.network, *self.action_steps]
        return [part.code for part in parts if part.code]

    @property
    def steps_that_change_recordings(self) -> list[str]:
        """The observation steps that RLlib's recordings may have been through, and that must not run twice."""
        return [part.name for part in self.observation_steps if part.code or part.is_filter]

    @property
    def has_empty_filter(self) -> bool:
        return any(part.settings.get("samples") == 0 for part in self.observation_steps)

    @property
    def has_per_agent_filter(self) -> bool:
        return any(part.settings.get("per_agent") for part in self.observation_steps)

    @property
    def network_action_space(self) -> Space:
        """The space that the module was built with, where `action_space` is this agent's."""
        return self.network.settings["action_space"]


class Reader(Protocol):
    """A checkpoint in some format, which may hold several modules that serve several agents."""

    module_ids: list[str]
    agent_ids: list[AgentID]  # Empty where the files list none.
    default_module: str | None
    multi_agent: bool

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> Description: ...

    def mapped_module(self, agent_id: AgentID) -> str | None:
        """What the saved `policy_mapping_fn` says, if it may be run and can answer."""

    def facts(self) -> dict[str, object]:
        """What the files tell even if the policy is refused. It never raises, and leaves out what it cannot learn.

        The keys are algorithm, ray_version, api_stack, framework, env, gamma, observation_space and action_space.
        """


def read_weights(state: dict[str, object], where: object) -> dict[str, np.ndarray]:
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, np.ndarray | np.generic):
            raise CheckpointError(f"in {where}, expected named NumPy arrays, but found {type(value).__name__}.")
    return {name: np.asarray(value) for name, value in state.items()}


def read_filter(state: Settings, demean: bool, destd: bool, clip: float | None) -> Part:
    """A MeanStdFilter from its running statistics, one entry for each leaf of the observation."""
    saved = state["running_stats"]
    entries = saved if isinstance(saved, list) else [saved]
    stats = [decoding.fields(entry) for entry in entries]
    means, variances = [], []
    for entry in stats:
        count, mean = int(entry["num_pushes"]), decoding.array(entry["mean_array"])
        older = "std_array" in entry  # Despite its name, the same sum of squared differences.
        squares = decoding.array(entry["std_array" if older else "sum_sq_diff_array"])
        means.append(mean)
        stand_in = mean**2 * older  # For too few samples RLlib once took the squared mean, and now takes 0.
        variances.append(np.asarray(squares / (count - 1) if count > 1 else stand_in))
    settings = {"samples": max(int(entry["num_pushes"]) for entry in stats), "mean": means, "var": variances}
    options = {"demean": bool(demean), "destd": bool(destd), "clip": float(clip) if clip else None}
    return Part(MEAN_STD_FILTER, settings | options)


def read_env(config: Settings) -> dict[str, Any]:
    """The env that an algorithm's config names, as `Description` holds it."""
    env, options = config.get("env"), config.get("env_config") or {}
    simple = isinstance(options, dict) and all(map(_is_simple, options.values()))
    return {
        "env_id": env if isinstance(env, str) else None,
        "env_config": decoding.to_json_types(options) if simple else None,
    }


def _is_simple(value: object) -> bool:
    if isinstance(value, list | tuple):
        return len(value) < 100 and all(map(_is_scalar, value))
    return _is_scalar(value)


def _is_scalar(value: object) -> bool:
    return value is None or isinstance(value, bool | int | float | str)
