"""The new stack's saved connector pipelines."""

from __future__ import annotations

from typing import Any

from gymnasium.spaces import Space

from rl_preproc.checkpoints import audit, decoding
from rl_preproc.checkpoints.components import CTOR, built_in, digest
from rl_preproc.checkpoints.description import MEAN_STD_FILTER, AgentID, Part, UserCode, read_filter
from rl_preproc.checkpoints.space_formats import dict_parts, read_space
from rl_preproc.checkpoints.trusted import Trust, require_class
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.storage import Location

# Connectors that only move data about; a batch of arrays has no use for them.
_PLUMBING = {
    "AddObservationsFromEpisodesToBatch",
    "AddStatesFromEpisodesToBatch",
    "AddTimeDimToBatchAndZeroPad",
    "AgentToModuleMapping",
    "BatchIndividualItems",
    "GetActions",
    "ListifyDataForVectorEnv",
    "ModuleToAgentUnmapping",
    "NumpyToTensor",
    "RemoveSingleTsTimeRankFromBatch",
    "TensorToNumpy",
    "UnBatchToIndividualItems",
}


class Pipeline:
    """A saved connector pipeline: its input spaces, and its connectors in order."""

    def __init__(self, folder: Location, trust: Trust | None) -> None:
        self._folder, self._trust = folder, trust
        saved = decoding.load(folder, CTOR)
        self._class = saved["class"]
        self._spaces, kwargs = saved["ctor_args_and_kwargs"]
        self.connectors = kwargs["connectors"]

    @property
    def maps_agents(self) -> bool:
        return any(built_in(cls) == "AgentToModuleMapping" for cls, _, _ in self.connectors)

    def agents(self) -> list[AgentID]:
        observations, actions = dict_parts(self._spaces[0]), dict_parts(self._spaces[1])
        if observations is None or actions is None:
            return []
        return list(observations) if set(observations) == set(actions) else []

    def space(self, name: str, agent_id: AgentID | None) -> Space:
        """The env's space of this name. Only this agent's is read, so that another's cannot stand in its way."""
        trust, index = self._trust, ("observation_space", "action_space").index(name)

        def unpickled() -> object:
            assert trust
            space = trust.load(self._folder, CTOR)["ctor_args_and_kwargs"][0][index]
            return space if agent_id is None else space.spaces[agent_id]

        saved: Any = self._spaces[index]
        if agent_id is not None:
            saved = (dict_parts(saved) or {})[agent_id]
        return read_space(saved, unpickled if trust else None)

    def parts(self, agent_id: AgentID | None, multi_agent: bool) -> list[Part]:
        audit.require_stock_class("connector pipeline", self._class, self._trust)
        parts = []
        for index, (cls, _, kwargs) in enumerate(self.connectors):
            name = built_in(cls)
            if name in _PLUMBING:
                continue
            in_batch = self._finds_a_batch(index)
            if name is None:
                place = {"by_agent": multi_agent and bool(self.agents()), "in_batch": in_batch}
                parts.append(Part(cls.label, place, self._user_code(index, cls.label)))
            elif name == MEAN_STD_FILTER:
                if any(part.is_filter for part in parts):
                    raise UnsupportedError("two MeanStdFilters are not supported: RLlib saves only one's state.")
                parts.append(self._filter(agent_id))
            else:
                settings = decoding.to_json_types({k: v for k, v in kwargs.items() if not k.startswith("input_")})
                only = settings.pop("agent_ids", None) if settings.pop("multi_agent", False) else None
                if not only or agent_id in only:
                    parts.append(Part(name, settings))
        return parts

    def _finds_a_batch(self, index: int) -> bool:
        """Whether a connector comes after the observations were copied to the batch. Odd places are refused."""
        classes = [cls for cls, _, _ in self.connectors]
        names = list(map(built_in, classes))
        before = [name for name in names[:index] if name in _PLUMBING]
        after = [name for name in names[index:] if name in _PLUMBING]
        if self._folder.name == "module_to_env_connector":
            odd = [f"before {name}" for name in after if name != "ListifyDataForVectorEnv"]
        else:
            # RLlib's own steps change the episode, which the network no longer sees once the batch is filled.
            odd = [f"after {name}" for name in before if names[index] or name != "AddObservationsFromEpisodesToBatch"]
        if odd:
            raise UnsupportedError(
                f"the connector {names[index] or classes[index].label} is not supported {odd[0]}. Supported is the "
                "place that RLlib gives it beside its default connectors."
            )
        return "AddObservationsFromEpisodesToBatch" in before

    def _filter(self, agent_id: AgentID | None) -> Part:
        by_agent = decoding.load(self._folder / MEAN_STD_FILTER, "state")
        if None not in by_agent and agent_id not in by_agent:
            raise CheckpointError(f"the MeanStdFilter is per agent; pass agent_id, one of {list(by_agent)}.")
        state = by_agent[None if None in by_agent else agent_id]
        part = read_filter(state, state["de_mean_to_zero"], state["de_std_to_one"], state["clip_by_value"])
        return part if None in by_agent else Part(part.name, {**part.settings, "per_agent": True})

    def _user_code(self, index: int, label: str) -> UserCode:
        if not self._trust:
            return UserCode(label, digest(self._folder))
        cls, args, kwargs = self._trust.load(self._folder, CTOR)["ctor_args_and_kwargs"][1]["connectors"][index]
        folder = self._folder / label.rpartition(".")[2]
        state = self._trust.load(folder, "state") if folder.is_dir() else None
        return UserCode(label, digest(self._folder, cls), require_class(cls, label), args, kwargs, state)
