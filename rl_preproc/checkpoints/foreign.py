"""Checkpoints that are whole but that nothing here can run, each known by what it is."""

from __future__ import annotations

import zipfile
from contextlib import suppress
from typing import NoReturn

from rl_preproc.checkpoints import decoding, early_configs, facts
from rl_preproc.checkpoints.components import CTOR
from rl_preproc.checkpoints.description import AgentID, Settings
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.storage import Location

_FIRST_MODULES = (2, 40)
_EARLY_MODULE_FILES = (
    "rl_module_metadata.json",
    "module_state_dir",
    "learner/module_state",
    "learner/learner_state.pkl",
)
_FROM_TORCH = "pass its network to Policy.from_torch"


class RefusingReader:
    """Tells what it can of a checkpoint, and refuses its policy."""

    multi_agent = False
    default_module: str | None = None

    def __init__(self, refusal: str, known: dict[str, object]) -> None:
        self._refusal, self._known = refusal, known
        self.module_ids = ["default_policy"]
        self.agent_ids: list[AgentID] = []

    def refuse(self) -> NoReturn:
        raise UnsupportedError(self._refusal)

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> NoReturn:
        self.refuse()

    def mapped_module(self, agent_id: AgentID) -> str | None:
        return None

    def facts(self) -> dict[str, object]:
        return dict(self._known)


def for_archive(file: Location) -> RefusingReader | None:
    """The reader of a zip file, which torch.save writes too."""
    with file.open() as stream:
        if stream.read(4) != b"PK\x03\x04":
            return None
        with zipfile.ZipFile(stream) as archive:
            names = archive.namelist()
    if "_stable_baselines3_version" in names or {"data", "policy.pth"} <= set(names):
        return RefusingReader(
            f"{file} is a Stable-Baselines3 model, which is not supported; RLlib's checkpoints are. "
            f"Load it with Stable-Baselines3, and {_FROM_TORCH}.",
            {"framework": "Stable-Baselines3"},
        )
    if any(name.endswith("/data.pkl") for name in names):
        return RefusingReader(
            f"{file} was written by torch.save, and has none of a policy's spaces or steps. Pass RLlib's "
            f"checkpoint, or load it with torch and {_FROM_TORCH}.",
            {"framework": "torch"},
        )
    raise CheckpointError(f"{file} is a zip archive. Unpack it, and pass the checkpoint's folder.")


def for_flat_weights(where: Location, state: object) -> RefusingReader | None:
    if not isinstance(state, dict) or not {"weights", "filter"} <= state.keys():
        return None
    return RefusingReader(
        f"{where} is a checkpoint of RLlib's ES or ARS, which are not supported; docs/checkpoints.md lists what is.",
        {"algorithm": "ES or ARS", "api_stack": "old"},
    )


def for_folder(folder: Location) -> RefusingReader | None:
    """The reader of what RLlib wrote with neither policies nor today's RLModules."""
    if (folder / "policies").is_dir() or decoding.find(folder, "policy_state"):
        return None
    version = facts.ray_version(folder)
    release = early_configs.release_of(version)
    state: Settings = {}
    if not decoding.find(folder, CTOR) and decoding.find(folder, "algorithm_state"):
        with suppress(CheckpointError):
            state = decoding.load(folder, "algorithm_state")
    if reader := for_flat_weights(folder, state):
        return reader
    has_early_files = any((folder / name).is_dir() or (folder / name).is_file() for name in _EARLY_MODULE_FILES)
    has_modules = (folder / "learner_group").is_dir() or (folder / "learner").is_dir()
    is_early = release is not None and release < _FIRST_MODULES
    if not has_early_files and not (is_early and (has_modules or decoding.find(folder, "module_state"))):
        return None
    known = facts.learn(
        {
            "algorithm": lambda: state["algorithm_class"].label.rpartition(".")[2],
            "ray_version": lambda: version,
            "api_stack": lambda: "new",
            "env": lambda: decoding.fields(state["config"])["env"],
            "gamma": lambda: decoding.fields(state["config"])["gamma"],
        }
    )
    return RefusingReader(
        f"{folder} holds an RLModule from Ray {version or 'before 2.40'}, when that API stack was experimental. "
        f"RLModules are supported from Ray 2.40 on. Load it in the Ray that wrote it, and {_FROM_TORCH}.",
        known,
    )
