"""Checkpoints of RLlib's new API stack: RLModules with ConnectorV2 pipelines."""

from __future__ import annotations

import json

from rl_preproc.checkpoints import audit, decoding, known_settings, offline
from rl_preproc.checkpoints.components import CTOR, built_in, digest
from rl_preproc.checkpoints.description import (
    AgentID,
    Description,
    Part,
    Settings,
    UserCode,
    read_env,
    read_weights,
)
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.model_configs import read_module_config
from rl_preproc.checkpoints.pipelines import Pipeline
from rl_preproc.checkpoints.space_formats import read_space
from rl_preproc.checkpoints.trusted import MappingFunction, Trust, require_class
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.spaces import Arrays
from rl_preproc.storage import Location

MODULES = "learner_group/learner/rl_module"


class NewStackReader:
    def __init__(self, folder: Location, trust: Trust | None) -> None:
        self._trust = trust
        self._root = self._algorithm_folder(folder)
        modules = self._root / MODULES if self._root else folder
        if not modules.is_dir():
            raise CheckpointError(f"{modules} is missing. Copy the whole checkpoint folder.")
        inner = {sub.name: sub for sub in modules.folders() if sub.name[0] != "."}
        self._modules = inner or {modules.name: modules}
        self.module_ids = list(self._modules)
        self.default_module = folder.name if folder.parent == modules else None

        self._algorithm, self._config = None, {}
        if self._root:
            saved = decoding.load(self._root, CTOR)
            args, kwargs = saved["ctor_args_and_kwargs"]
            self._algorithm = saved["class"].label.rpartition(".")[2]
            self._config = decoding.fields(args[0] if args else kwargs["config"])
        self._require_stock_classes(modules if inner else modules.parent, bool(inner))
        self._before = self._pipeline("env_to_module_connector")
        self._after = self._pipeline("module_to_env_connector")
        self.multi_agent = len(self._modules) > 1
        self.agent_ids: list[AgentID] = []
        if self._before and (self.multi_agent or self._before.maps_agents):
            self.multi_agent = True
            self.agent_ids = self._before.agents()

    @staticmethod
    def _algorithm_folder(folder: Location) -> Location | None:
        """The folder itself, or the checkpoint that it lies in, which has its connectors."""
        if decoding.find(folder, "algorithm_state") or (folder / "learner_group").is_dir():
            return folder
        above, found, _ = (folder.path + "/").rpartition("/learner_group/")
        if not found:
            return None
        root = Location(folder.fs, above)
        return root if any(entry.is_file for entry in root.entries()) else None

    def _require_stock_classes(self, container: Location, holds_modules: bool) -> None:
        """RLlib acts through its env runner and through the module that holds the others."""
        if decoding.find(container, CTOR):
            saved = decoding.load(container, CTOR)
            # The folder above a lone module may be that of anything else.
            if holds_modules or "rl_module_specs" in saved["ctor_args_and_kwargs"][1]:
                audit.require_stock_class("multi_rl_module_class", saved["class"], self._trust)
        spec = decoding.fields(self._config.get("_rl_module_spec"))
        audit.require_stock_class("multi_rl_module_class", spec.get("multi_rl_module_class"), self._trust)
        audit.require_stock_class("env_runner_cls", self._config.get("env_runner_cls"), self._trust)

    def _pipeline(self, name: str) -> Pipeline | None:
        if self._root:
            for folder in (self._root / "env_runner", self._root, self._root / "eval_env_runner"):
                if (folder / name).is_dir():
                    if folder != self._root and decoding.find(folder, CTOR):
                        audit.require_stock_class("env_runner_cls", decoding.load(folder, CTOR)["class"], self._trust)
                    return Pipeline(folder / name, self._trust)
        # Offline algorithms save no pipelines, which is harmless when they had the default ones.
        if self._config.get(f"_{name}") is not None:
            raise CheckpointError(
                f"the config sets {name}, but {self._root} holds no env_runner/{name} folder, so its steps "
                "are unknown. Copy the whole checkpoint, or save it from an algorithm that has an env runner."
            )
        return None

    def mapped_module(self, agent_id: AgentID) -> str | None:
        trust, root = self._trust, self._root
        if not trust or not root:
            return None

        def mapping() -> MappingFunction:
            config = trust.load(root, CTOR)["ctor_args_and_kwargs"][0][0]
            return config["policy_mapping_fn"] if isinstance(config, dict) else config.policy_mapping_fn

        return trust.mapped_module(mapping, agent_id)

    def read_policy(self, module_id: str, agent_id: AgentID | None) -> Description:
        folder = self._modules[module_id]
        saved = decoding.load(folder, CTOR)
        kwargs = saved["ctor_args_and_kwargs"][1]
        if "observation_space" not in kwargs:
            raise UnsupportedError(
                f"{folder} holds {saved['class'].label} without its spaces. Expected an RLModule saved by "
                "Ray 2.40 or later; restore it in its own Ray version and save it again from a newer one."
            )
        network_space, action_space = (read_space(kwargs["observation_space"]), read_space(kwargs["action_space"]))
        observation_space, before = network_space, []
        if self._before:
            observation_space, env_actions = self._before.spaces(agent_id if self.agent_ids else None)
            before = self._before.parts(agent_id, self.multi_agent)
            # The module's space is that of the first agent; the bounds that count are this agent's.
            action_space = env_actions
        after = self._after.parts(agent_id, self.multi_agent) if self._after else []
        scaling = self._config if not self._after else {"normalize_actions": False}
        if after and after[-1].name == "NormalizeAndClipActions":
            scaling = after.pop().settings
        metadata = folder / "metadata.json"
        weights = read_weights(decoding.load(folder, "module_state"), folder / "module_state")
        version = json.loads(metadata.read()).get("ray_version") if metadata.is_file() else None
        network = self._network(folder, saved["class"], kwargs, weights)
        audit.require_known("algorithm", self._config, known_settings.ALGORITHM, version)
        audit.require_known("model", network.settings.get("model", {}), known_settings.MODEL, version)
        return Description(
            algorithm=self._algorithm,
            ray_version=version,
            api_stack="new",
            **read_env(self._config),
            module_id=module_id,
            agent_id=agent_id,
            observation_space=observation_space,
            observation_steps=before,
            network_space=network_space,
            network=network,
            weights=weights,
            action_steps=after,
            action_space=action_space,
            unsquash=bool(scaling["normalize_actions"]) if self._root else None,
            clip=bool(scaling.get("clip_actions") and not scaling["normalize_actions"]),
            unsaved_step=offline.unsaved_step(self._config, before),
        )

    def _network(self, folder: Location, cls: Record, kwargs: Settings, weights: Arrays) -> Part:
        name, catalog = built_in(cls), kwargs.get("catalog_class")
        if ".tf." in cls.name or self._config.get("framework_str", "torch") != "torch":
            raise UnsupportedError(f"{cls.label} is a TensorFlow module; only torch checkpoints are supported.")
        settings = {
            "action_space": read_space(kwargs["action_space"]),
            "inference_only": bool(kwargs.get("inference_only")),
        }
        if name and (catalog is None or built_in(catalog)):
            model = read_module_config(kwargs["model_config"], read_space(kwargs["observation_space"]), weights)
            return Part(name, {**settings, "model": model})
        label = catalog.label if name and catalog else cls.label
        if not self._trust:
            return Part(name or cls.label, settings, UserCode(label, digest(folder)))
        saved = self._trust.load(folder, CTOR)
        args, real = saved["ctor_args_and_kwargs"]
        module_class = require_class(saved["class"], cls.label)
        catalog_class = require_class(real.get("catalog_class"), label)
        code = UserCode(label, digest(folder, module_class, catalog_class), module_class, args, real)
        return Part(name or cls.label, settings, code)
