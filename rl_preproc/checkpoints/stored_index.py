"""The index of a stored preprocessor or Chain, as far as it names the folders of its policies."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import AgentID, Description
from rl_preproc.checkpoints.saved import SavedReader
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.storage import Location

FORMAT_VERSION = 2
INDEX = "preprocessor.json"
_PART_NAME = re.compile(r"policy_\d+|policy-[0-9a-f]{16}|step-[0-9a-f]{16}\.pkl")

Entry = dict[str, Any]  # A step in JSON.


def read_index(root: Location) -> Entry:
    index = json.loads(decoding.read_bytes(root / INDEX))
    if index["format_version"] > FORMAT_VERSION:
        raise UnsupportedError(f"{root} was written by a later release. Upgrade rl-preproc.")
    return index


def flattened(entry: Entry) -> Iterator[Entry]:
    if "steps" not in entry:
        yield entry
    for inner in entry.get("steps", ()):
        yield from flattened(inner)


def part_names(entry: Entry) -> list[str]:
    if "pickle" in entry:
        names = [entry["pickle"]]
    elif "folders" in entry:
        names = entry["folders"]
    else:
        names = [f"policy_{index}" for index in range(len(entry["agents"]))]
    if not all(map(_PART_NAME.fullmatch, names)):
        raise ValueError(f"{names} are not names that `save` gives")
    return names


class StoredReader(SavedReader):
    """The policy of a stored preprocessor, or its policy for each agent. A Chain's other steps are not read."""

    def __init__(self, root: Location) -> None:
        entries = [entry for entry in flattened(read_index(root)) if "pickle" not in entry]
        choices = {tuple(zip(entry["agents"], part_names(entry), strict=True)) for entry in entries}
        if not choices:
            raise CheckpointError(f"{root} holds a Chain with no policy in it. Open it with PolicyPreprocessor.load.")
        if len(choices) > 1:
            folders = sorted({str(root / name) for choice in choices for _, name in choice})
            raise CheckpointError(f"{root} holds a Chain with several policies; pass one of {folders}.")
        self._policies = {agent: SavedReader(root / name).description for agent, name in choices.pop()}
        self.module_ids = list(dict.fromkeys(policy.module_id for policy in self._policies.values()))
        self.agent_ids = [agent for agent in self._policies if agent is not None]
        self.multi_agent = bool(self.agent_ids)
        self.default_module = None
        self.description = next(iter(self._policies.values()))

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> Description:
        policy = self._policies.get(str(agent_id))
        if policy and policy.module_id == module_id:
            return policy
        return next(policy for policy in self._policies.values() if policy.module_id == module_id)

    def mapped_module(self, agent_id: AgentID) -> str | None:
        return self._policies.get(str(agent_id), self.description).module_id
