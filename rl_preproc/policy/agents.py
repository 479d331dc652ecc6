"""A policy for each agent, from whatever the user gave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rl_preproc.checkpoints.formats import open_source
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError, InputError
from rl_preproc.policy.policy import Policy


class Agents:
    """Looks up an agent's policy. A checkpoint is read once, and an agent's policy is built on first use."""

    def __init__(self, given: Any, trust_code: bool = False, classes: Any = None, **loading: Any) -> None:
        self._loading, self._reader = loading, None
        self._policies: dict[str | None, Policy] = {}
        if isinstance(given, Policy):
            self._policies[None] = given
        elif isinstance(given, Mapping):
            if not given:
                raise InputError("the dict of policies is empty; give a policy for each agent id.")
            for agent, one in given.items():
                options = {**loading, "agent_id": agent}
                self._policies[str(agent)] = Agents(one, trust_code, classes, **options).only()
        else:
            self._reader = open_source(given, Trust(classes) if trust_code else None)

    def only(self) -> Policy:
        """The one policy of a single agent."""
        if None not in self._policies:
            if self._reader is None:
                raise InputError("a dict of policies needs several agents: pass agent_column, or a multi-agent env.")
            self._policies[None] = Policy.from_reader(self._reader, **self._loading)
        return self._policies[None]

    def routed(self, by_agent: bool) -> dict[str | None, Policy]:
        return self.by_agent() if by_agent else {None: self.only()}

    def by_agent(self, expected: Any = ()) -> dict[str | None, Policy]:
        """Policies by agent id as text; one under None serves every agent."""
        reader = self._reader
        if reader is None:
            return self._policies
        agents = reader.agent_ids or expected
        chosen = self._loading.get("module_id") or self._loading.get("agent_id") or reader.default_module
        if not agents and len(reader.module_ids) > 1 and chosen is None:
            raise CheckpointError(
                f"this checkpoint does not list its agents. Pass {{agent id: Policy}}, loading each with its "
                f"module_id, one of {reader.module_ids}."
            )
        if not reader.multi_agent or not agents or self._loading.get("agent_id") is not None:
            return {None: self.only()}
        return {str(agent): Policy.from_reader(reader, **{**self._loading, "agent_id": agent}) for agent in agents}
