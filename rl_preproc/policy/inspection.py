"""What a checkpoint holds and needs, found without running any of its code."""

from __future__ import annotations

from typing import Any

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import Description, Reader
from rl_preproc.checkpoints.formats import open_source
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.errors import CheckpointError
from rl_preproc.policy.loading import LoadOptions
from rl_preproc.policy.policy import Policy
from rl_preproc.policy.selection import fits
from rl_preproc.spaces import format_space, has_box


def inspect_checkpoint(source: CheckpointSource) -> dict[str, Any]:
    reader = open_source(source, None)
    with decoding.reading("the checkpoint"):
        served = {module: _served(reader, module) for module in reader.module_ids}
    first = next(iter(served.values()))[0]
    return {
        "algorithm": first.algorithm,
        "ray_version": first.ray_version,
        "api_stack": first.api_stack,
        "env": first.env_id,
        "needs_trust": any(one.user_code for policies in served.values() for one in policies),
        "modules": [_module(reader, policies) for policies in served.values()],
    }


def _served(reader: Reader, module_id: str) -> list[Description]:
    """The module with each agent whose spaces fit it."""
    if not reader.agent_ids:
        return [reader.read_policy(module_id, None)]
    policies = [reader.read_policy(module_id, agent) for agent in reader.agent_ids]
    if len(policies) == 1:
        return policies
    return list(filter(fits, policies)) or policies


def _action_scaling(policy: Description) -> list[str]:
    if not has_box(policy.action_space):
        return []
    if policy.unsquash:
        return ["unsquash"]
    return ["clip"] if policy.clip else []


def _module(reader: Reader, policies: list[Description]) -> dict[str, object]:
    one = policies[0]
    found: dict[str, object] = {
        "module_id": one.module_id,
        "fitting_agents": [policy.agent_id for policy in policies] if reader.agent_ids else None,
        "network": one.network.name,
        "observation_space": format_space(one.observation_space),
        "action_space": format_space(one.action_space),
        "observation_steps": [part.name for part in one.observation_steps],
        "action_steps": [part.name for part in one.action_steps] + _action_scaling(one),
        "user_code": [code.label for code in one.user_code],
    }
    try:
        policy = Policy(LoadOptions(module_id=one.module_id, agent_id=one.agent_id).read_policy(reader))
    except CheckpointError as error:
        return found | {"outputs": None, "columns": None, "refused": str(error)}
    columns = ["obs_column", *policy.program("action").required_columns]
    return found | {"outputs": policy.available_outputs, "columns": columns, "refused": None}
