"""A policy for each agent, from whatever the user gave."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rl_preproc.checkpoints.description import AgentID
from rl_preproc.errors import CheckpointError, InputError
from rl_preproc.policy.loading import LoadOptions
from rl_preproc.policy.policy import Policy


class Agents:
    """Looks up an agent's policy. A checkpoint is read once, and an agent's policy is built on first use."""

    def __init__(self, given: Any, options: Mapping[str, Any]) -> None:
        self._loading, self._reader = LoadOptions.of(options), None
        self._policies: dict[str | None, Policy] = {}
        if isinstance(given, Policy):
            self._policies[None] = _loaded_with(given, options)
        elif isinstance(given, Mapping):
            if not given:
                raise InputError("the dict of policies is empty; give a policy for each agent id.")
            for agent, one in given.items():
                own = options if isinstance(one, Policy) else {**options, "agent_id": agent}
                self._policies[str(agent)] = Agents(one, own).only()
        else:
            self._reader = self._loading.open(given)

    @classmethod
    def of(cls, given: Any, options: Mapping[str, Any]) -> Agents:
        """Lets a command read a checkpoint once for several jobs."""
        return given if isinstance(given, Agents) else cls(given, options)

    def only(self) -> Policy:
        """The one policy of a single agent."""
        if self._reader is None and None not in self._policies:
            raise InputError("a dict of policies needs several agents: pass agent_column, or a multi-agent env.")
        return self._built(None)

    def routed(self, by_agent: bool) -> dict[str | None, Policy]:
        return self.by_agent() if by_agent else {None: self.only()}

    def by_agent(self, expected: Any = ()) -> dict[str | None, Policy]:
        """Policies by agent id as text; one under None serves every agent."""
        reader, loading = self._reader, self._loading
        if reader is None and None not in self._policies:
            return self._policies
        if reader and reader.multi_agent and loading.agent_id is None:
            if agents := reader.agent_ids or expected:
                return {str(agent): self._built(agent) for agent in agents}
            if len(reader.module_ids) > 1 and not (loading.module_id or reader.default_module):
                raise CheckpointError(
                    f"this checkpoint does not list its agents. Pass {{agent id: Policy}}, loading each with its "
                    f"module_id, one of {reader.module_ids}."
                )
        policy = self.only()
        # One agent's filter would scale the others' observations wrongly.
        own = any(part.settings.get("per_agent") for part in policy.description.observation_steps)
        return {str(policy.description.agent_id) if own else None: policy}

    def _built(self, agent: AgentID | None) -> Policy:
        key = None if agent is None else str(agent)
        if self._reader and key not in self._policies:
            loading = self._loading if agent is None else replace(self._loading, agent_id=agent)
            self._policies[key] = Policy(loading.describe(self._reader), loading.device)
        return self._policies[key]


def _loaded_with(policy: Policy, options: Mapping[str, Any]) -> Policy:
    """The policy, unless an option asks for another than the one that was loaded."""
    has = {"module_id": policy.description.module_id, "agent_id": policy.description.agent_id, "device": policy.device}
    for name, value in has.items():
        if options.get(name) is not None and str(options[name]) != str(value):
            raise InputError(
                f"{name} is {options[name]!r}, but the Policy was loaded with {value!r}. Pass it to from_checkpoint."
            )
    return policy
