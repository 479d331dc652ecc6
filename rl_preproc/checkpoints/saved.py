"""The folder that `Policy.save` writes: JSON for the description, safetensors for its arrays."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from typing import Any

import numpy as np
import safetensors.numpy
from gymnasium.spaces import Space

from rl_preproc.checkpoints import decoding, facts, limits
from rl_preproc.checkpoints.description import AgentID, Description, Part
from rl_preproc.checkpoints.space_formats import read_space, space_as_dict
from rl_preproc.errors import CheckpointError, OutputError, UnsupportedError
from rl_preproc.spaces import format_space, leaves
from rl_preproc.storage import Location

# Version 2 adds a torch module's list of calls. Other policies are written as version 1, which every release opens.
FORMAT_VERSION = 2
DESCRIPTION = "policy.json"


def _encode(description: Description) -> tuple[dict[str, object], bytes]:
    arrays: dict[str, np.ndarray] = {}

    def encode(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if isinstance(value, np.ndarray):
            arrays[name := str(len(arrays))] = np.array(value, order="C")
            return {"$array": name}
        if isinstance(value, Space):
            return {"$space": encode(space_as_dict(value))}
        if isinstance(value, Part) and value.code:
            return {"$part": value.name, "code": value.code.digest}
        if isinstance(value, Part):
            return {"$part": value.name, "settings": encode(value.settings)}
        if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
            return {"$pairs": encode(list(value.items()))}
        if isinstance(value, dict):
            return {key: encode(part) for key, part in value.items()}
        return [encode(part) for part in value] if isinstance(value, list | tuple) else value

    # Text in an env's config may be a key or a password, and must not travel with the policy.
    if any(isinstance(value, str | list) for value in (description.env_config or {}).values()):
        description = dataclasses.replace(description, env_config=None)
    content = {field.name: encode(getattr(description, field.name)) for field in dataclasses.fields(description)}
    del content["unsaved_step"], content["float16_actions"]
    return content, safetensors.numpy.save(arrays)


def fingerprint(description: Description) -> str:
    """A hash of all that a policy's files say: the same wherever they lie, and after `save`."""
    content, arrays = _encode(description)
    # Feature folders that record the plain hash of such a policy hold actions that were unsquashed or rounded.
    if any(leaf.space.dtype == np.float16 for leaf in leaves(description.action_space, "action")):
        content["float16_actions"] = "as in RLlib"
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode() + arrays).hexdigest()


def write(description: Description, folder: Location) -> None:
    network = description.network
    if network.is_torch_module and network.code:
        raise UnsupportedError(
            f"a saved policy holds no code, and {network.code.label} cannot do without its own, because "
            f"{network.settings['why_not_data']}. Change that, or keep its state_dict and call Policy.from_torch again."
        )
    if description.user_code:
        raise UnsupportedError(
            f"a saved policy holds no code, and this one needs {description.user_code[0].label}. "
            "Keep its RLlib checkpoint instead."
        )
    if folder.is_file():
        raise OutputError(f"{folder} is a file; pass a folder.")
    content, arrays = _encode(description)
    digest = hashlib.sha256(arrays).hexdigest()
    header = {"format_version": 1, "arrays": f"arrays-{digest[:16]}.safetensors", "sha256": digest}
    if network.is_torch_module:  # One changed digit among its calls would still be a valid module.
        header |= {"format_version": 2, "policy_sha256": _digest(content)}
    earlier = _header(folder)["arrays"] if (folder / DESCRIPTION).is_file() else None
    # The description switches over in one move, so an earlier policy stays whole until the new one is.
    (folder / str(header["arrays"])).replace(arrays)
    (folder / DESCRIPTION).replace(json.dumps({**header, "policy": content}, indent=1).encode())
    if earlier not in (None, header["arrays"]):
        (folder / earlier).delete()


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _header(folder: Location) -> dict[str, Any]:
    with decoding.reading(folder / DESCRIPTION):
        header = json.loads(decoding.read_bytes(folder / DESCRIPTION))
        if header["format_version"] > FORMAT_VERSION:
            raise UnsupportedError(
                f"{folder} has format version {header['format_version']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade rl-preproc."
            )
        return {**header, "arrays": f"arrays-{bytes.fromhex(header['sha256']).hex()[:16]}.safetensors"}


class SavedReader:
    multi_agent = False

    def __init__(self, folder: Location) -> None:
        header = _header(folder)
        if header["format_version"] >= 2 and _digest(header["policy"]) != header["policy_sha256"]:
            raise CheckpointError(f"{folder / DESCRIPTION} is damaged or was edited. Copy or save the policy again.")
        content = decoding.read_bytes(folder / header["arrays"])
        if hashlib.sha256(content).hexdigest() != header["sha256"]:
            raise CheckpointError(f"{folder / header['arrays']} is damaged. Copy or save the policy again.")
        self._arrays = safetensors.numpy.load(content)
        self.description = Description(**self._decode(header["policy"]))
        self.default_module: str | None = self.description.module_id
        self.module_ids = [self.description.module_id]
        self.agent_ids = [] if self.description.agent_id is None else [self.description.agent_id]

    def _decode(self, value: Any, depth: int = 0) -> Any:
        # A level of a space takes two in JSON, and the description adds a few around it.
        limits.require(depth, 4 * limits.NESTING, "the nesting of a saved policy")
        if isinstance(value, list):
            return [self._decode(part, depth + 1) for part in value]
        if not isinstance(value, dict):
            return value
        value = {key: self._decode(part, depth + 1) for key, part in value.items()}
        if "$array" in value:
            return self._arrays[value["$array"]]
        if "$space" in value:
            return read_space(value["$space"])
        if "$pairs" in value:
            return dict(value["$pairs"])
        return Part(value["$part"], value["settings"]) if "$part" in value else value

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> Description:
        return self.description

    def facts(self) -> dict[str, object]:
        policy = self.description
        return facts.learn(
            {
                "algorithm": lambda: policy.algorithm,
                "ray_version": lambda: policy.ray_version,
                "api_stack": lambda: policy.api_stack,
                "framework": lambda: "torch",
                "env": lambda: policy.env_id,
                "observation_space": lambda: format_space(policy.observation_space),
                "action_space": lambda: format_space(policy.action_space),
            }
        )

    def mapped_module(self, agent_id: AgentID) -> str | None:
        return self.default_module
