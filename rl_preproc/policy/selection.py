"""Choose one module and one agent from a checkpoint, or say what the choices are."""

from __future__ import annotations

import dataclasses

from rl_preproc.checkpoints.description import AgentID, Description, Reader
from rl_preproc.checkpoints.saved import fingerprint
from rl_preproc.errors import CheckpointError
from rl_preproc.spaces import format_space


def select(reader: Reader, module_id: str | None, agent_id: AgentID | None) -> Description:
    if module_id is not None and str(module_id) not in reader.module_ids:
        raise CheckpointError(f"there is no module {module_id!r}; this checkpoint has {reader.module_ids}.")
    module_id = reader.default_module if module_id is None else str(module_id)
    if agent_id is not None:
        known = {str(agent): agent for agent in reader.agent_ids}
        if known and str(agent_id) not in known:
            raise CheckpointError(f"there is no agent {agent_id!r}; this checkpoint has {reader.agent_ids}.")
        agent_id = known.get(str(agent_id), agent_id)
        return reader.read_policy(module_id or _module_of(reader, agent_id), agent_id)
    if module_id is None:
        if len(reader.module_ids) > 1:
            agents = f", or agent_id, one of {reader.agent_ids}" if reader.agent_ids else ""
            raise CheckpointError(
                f"this checkpoint has several modules; pass module_id, one of {reader.module_ids}{agents}."
            )
        (module_id,) = reader.module_ids
    if len(reader.agent_ids) < 2:
        return reader.read_policy(module_id, next(iter(reader.agent_ids), None))
    # The agent matters only where the agents that this module can serve are treated differently.
    served = [agent for agent in reader.agent_ids if reader.mapped_module(agent) in (None, module_id)]
    policies = (reader.read_policy(module_id, agent) for agent in served or reader.agent_ids)
    candidates = list(filter(fits, policies))
    if len({fingerprint(dataclasses.replace(one, agent_id=None)) for one in candidates}) != 1:
        agents = str([one.agent_id for one in candidates] or reader.agent_ids)
        raise CheckpointError(
            f"the filters or spaces of module {module_id!r} differ by agent; pass agent_id, one of {agents}."
        )
    return candidates[0]


def _module_of(reader: Reader, agent_id: AgentID) -> str:
    if len(reader.module_ids) == 1:
        return reader.module_ids[0]
    if (mapped := reader.mapped_module(agent_id)) in reader.module_ids:
        return str(mapped)
    fitting = [module for module in reader.module_ids if fits(reader.read_policy(module, agent_id))]
    if len(fitting) != 1:
        raise CheckpointError(
            f"agent {agent_id!r} could act through any of {fitting or reader.module_ids}. Pass module_id (for a "
            "table or an env, a dict of policies by agent), or trust_code=True to ask the saved policy_mapping_fn."
        )
    return fitting[0]


def fits(policy: Description) -> bool:
    """Whether the agent's spaces allow it to act through this module."""
    from rl_preproc.graph.steps import build_steps

    if format_space(policy.action_space) != format_space(policy.network_action_space):
        return False
    if policy.user_code:
        return True
    steps = build_steps(policy)
    processed = steps[-1].output_space if steps else policy.observation_space
    return format_space(processed) == format_space(policy.network_space)
