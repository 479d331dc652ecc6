"""A policy for each agent, from whatever the user gave."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from rl_preproc.checkpoints.description import AgentID, Reader
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.errors import CheckpointError, InputError
from rl_preproc.policy.loading import LoadOptions
from rl_preproc.policy.policy import Policy

# The keys are agent ids. Mapping[AgentID, ...] would reject a dict[str, ...], since keys are invariant.
PolicySource = Policy | CheckpointSource | Mapping[Any, Policy | CheckpointSource]


class Agents:
    """Looks up an agent's policy. A checkpoint is read once, and an agent's policy is built on first use."""

    def __init__(self, given: PolicySource, options: Mapping[str, object]) -> None:
        self._options = LoadOptions.of(options)
        self._reader: Reader | None = None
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
            self._reader = self._options.open(given)

    @classmethod
    def of(cls, given: PolicySource | Agents, options: Mapping[str, object]) -> Agents:
        """Lets a command read a checkpoint once for several jobs."""
        return given if isinstance(given, Agents) else cls(given, options)

    def only(self) -> Policy:
        """The one policy of a single agent."""
        if self._reader is None and None not in self._policies:
            raise InputError("a dict of policies needs several agents: pass agent_column, or a multi-agent env.")
        return self._built(None)

    def routed(self, by_agent: bool) -> dict[str | None, Policy]:
        return self.by_agent() if by_agent else {None: self.only()}

    def by_agent(self, expected: Sequence[AgentID] = ()) -> dict[str | None, Policy]:
        """Policies by agent id as text; one under None serves every agent."""
        reader, options = self._reader, self._options
        if reader is None and None not in self._policies:
            return self._policies
        if reader and reader.multi_agent and options.agent_id is None:
            if agents := reader.agent_ids or expected:
                return {str(agent): self._built(agent) for agent in agents}
            if len(reader.module_ids) > 1 and not (options.module_id or reader.default_module):
                raise CheckpointError(
                    f"this checkpoint does not list its agents. Pass {{agent id: Policy}}, loading each with its "
                    f"module_id, one of {reader.module_ids}."
                )
        policy = self.only()
        if policy.description.has_per_agent_filter:  # It would scale the other agents' observations wrongly.
            return {str(policy.description.agent_id): policy}
        return {None: policy}

    def _built(self, agent: AgentID | None) -> Policy:
        key = None if agent is None else str(agent)
        if self._reader and key not in self._policies:
            options = self._options if agent is None else replace(self._options, agent_id=agent)
            self._policies[key] = Policy(options.read_policy(self._reader), options.device)
        return self._policies[key]


def _loaded_with(policy: Policy, options: Mapping[str, object]) -> Policy:
    """The policy, unless an option asks for another than the one that was loaded."""
    has = {"module_id": policy.description.module_id, "agent_id": policy.description.agent_id, "device": policy.device}
    for name, value in has.items():
        if options.get(name) is not None and str(options[name]) != str(value):
            raise InputError(
                f"{name} is {options[name]!r}, but the Policy was loaded with {value!r}. Pass it to from_checkpoint."
            )
    LoadOptions.of(options).given.require_same_spaces(policy.description)
    return policy
