"""What a checkpoint holds and needs, found without running any of its code unless that is trusted."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gymnasium.spaces import Space

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import Description, Reader
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.errors import CheckpointError
from rl_preproc.policy.loading import LoadOptions
from rl_preproc.policy.policy import Policy
from rl_preproc.policy.selection import fits, select
from rl_preproc.spaces import format_space, has_box

_FACTS = ("algorithm", "ray_version", "api_stack", "framework", "env", "gamma")
_SPACES = ("observation_space", "action_space")


def inspect_checkpoint(source: CheckpointSource, options: LoadOptions | None = None) -> dict[str, Any]:
    """All that can be learned. "refused" says why a module could not be read; a source that cannot be opened raises."""
    options = options or LoadOptions()
    reader = options.open(source)
    facts = reader.facts()
    served, refusals = [], []
    for module_id in _asked_for(reader, options):
        try:
            with decoding.reading("the checkpoint"):
                served.append(_served(reader, module_id, options))
        except CheckpointError as error:
            refusals.append(str(error))
    found = {name: facts.get(name) for name in _FACTS}
    if served:
        found |= _described(served[0][0])
    if refusals:  # Otherwise each module has its own.
        found |= {name: _space_as_text(facts.get(name)) for name in _SPACES}
    needs_trust = any(one.user_code for policies in served for one in policies)
    return found | {
        "needs_trust": needs_trust if needs_trust or not refusals else None,
        "modules": [_module(reader, policies, options) for policies in served],
        "refused": next(iter(refusals), None),
    }


def _asked_for(reader: Reader, options: LoadOptions) -> list[str]:
    return reader.module_ids if options.module_id is None else [str(options.module_id)]


def _described(policy: Description) -> dict[str, object]:
    known = {
        "algorithm": policy.algorithm,
        "ray_version": policy.ray_version,
        "api_stack": policy.api_stack,
        "env": policy.env_id,
    }
    return {name: value for name, value in known.items() if value is not None}


def _space_as_text(space: object) -> object:
    return format_space(space) if isinstance(space, Space) else space


def _served(reader: Reader, module_id: str, options: LoadOptions) -> list[Description]:
    """The module with each agent whose spaces fit it."""
    if module_id not in reader.module_ids or options.agent_id is not None:
        return [select(reader, module_id, options.agent_id)]  # It names the choices if this is none of them.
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


def _module(reader: Reader, policies: list[Description], options: LoadOptions) -> dict[str, object]:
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
        policy = Policy(replace(options, module_id=one.module_id, agent_id=one.agent_id).read_policy(reader))
    except CheckpointError as error:
        return found | {"outputs": None, "columns": None, "refused": str(error)}
    columns = ["obs_column", *policy.program("action").required_columns]
    return found | {"outputs": policy.available_outputs, "columns": columns, "refused": None}
