"""Checkpoints of RLlib's new API stack: RLModules with ConnectorV2 pipelines."""

from __future__ import annotations

import json
from collections.abc import Callable

from gymnasium.spaces import Space

from rl_preproc.checkpoints import audit, decoding, facts, known_settings, offline
from rl_preproc.checkpoints.components import CONTAINER, CTOR, RANDOM_MODULE, built_in, digest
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
from rl_preproc.checkpoints.trusted import MappingFunction, Trust, UnsupportedUntrusted, require_class
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.spaces import Arrays, format_space
from rl_preproc.storage import Location

MODULES = "learner_group/learner/rl_module"
_RANDOM_MODULE_PATH = f"ray.rllib.examples.rl_modules.classes.random_rlm.{RANDOM_MODULE}"
_CONTAINER_ROLE = "multi_rl_module_class"


def early_module_error(folder: Location) -> UnsupportedError:
    return UnsupportedError(
        f"{folder} holds an RLModule from before Ray 2.40, which is not supported, and which later Rays cannot restore "
        "either. Train again with Ray 2.40 or later. Or, in the Ray that wrote it, save the module's state_dict; then "
        "load that into a plain torch module with the same layers, and pass it to Policy.from_torch."
    )


class NewStackReader:
    def __init__(self, folder: Location, trust: Trust | None) -> None:
        self._trust = trust
        self._root = self._algorithm_folder(folder)
        modules = self._root / MODULES if self._root else folder
        # Until Ray 2.32 the modules lay in a folder of another name.
        self._is_early = not modules.is_dir() and (folder / "learner").is_dir()
        if not modules.is_dir() and not self._is_early:
            raise CheckpointError(f"{modules} is missing. Copy the whole checkpoint folder.")
        inner = {} if self._is_early else {sub.name: sub for sub in modules.folders() if sub.name[0] != "."}
        self._modules = {"default_policy": folder} if self._is_early else inner or {modules.name: modules}
        self._container, self._holds_modules = modules if inner else modules.parent, bool(inner)
        self.module_ids = list(self._modules)
        self.default_module = folder.name if folder.parent == modules else None

        self._algorithm, self._config = None, {}
        if self._root and not self._is_early:
            saved = decoding.load(self._root, CTOR)
            args, kwargs = saved["ctor_args_and_kwargs"]
            self._algorithm = saved["class"].label.rpartition(".")[2]
            self._config = decoding.fields(args[0] if args else kwargs["config"])
        self._runners: list[Location] = []
        self._before = self._pipeline("env_to_module_connector")
        self._after = self._pipeline("module_to_env_connector")
        self.multi_agent = len(self._modules) > 1
        self.agent_ids: list[AgentID] = []
        if self._before and (self.multi_agent or self._before.maps_agents):
            self.multi_agent = True
            self.agent_ids = self._before.agents()

    def facts(self) -> dict[str, object]:
        """Whatever can be learnt of the checkpoint, even of one whose policies are refused."""
        first = next(iter(self._modules.values()))
        lookups: dict[str, Callable[[], object]] = {
            "algorithm": lambda: self._algorithm,
            "ray_version": lambda: _ray_version(first),
            "api_stack": lambda: "new",
            "framework": lambda: decoding.to_json_types(self._config.get("framework_str")),
            "env": lambda: read_env(self._config)["env_id"],
            "gamma": lambda: float(self._config["gamma"]),
            "observation_space": lambda: format_space(self._env_space(first, "observation_space")),
            "action_space": lambda: format_space(self._env_space(first, "action_space")),
        }
        return facts.learn(lookups)

    def _env_space(self, module: Location, name: str) -> Space:
        if self._before:
            return self._before.space(name, None)
        return self._module_space(module, decoding.load(module, CTOR)["ctor_args_and_kwargs"][1], name)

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

    def _pipeline(self, name: str) -> Pipeline | None:
        if self._root:
            for folder in (self._root / "env_runner", self._root, self._root / "eval_env_runner"):
                if (folder / name).is_dir():
                    if folder != self._root and folder not in self._runners:
                        self._runners.append(folder)
                    return Pipeline(folder / name, self._trust)
        return None

    def _check_runner(self) -> None:
        """RLlib acts through its env runner and that runner's pipelines."""
        audit.require_stock_class("env_runner_cls", self._config.get("env_runner_cls"), self._trust)
        for folder in self._runners:
            if decoding.find(folder, CTOR):
                audit.require_stock_class("env_runner_cls", decoding.load(folder, CTOR)["class"], self._trust)
        # Offline algorithms save no pipelines, which is harmless when they had the default ones.
        for name, pipeline in (("env_to_module_connector", self._before), ("module_to_env_connector", self._after)):
            if pipeline is None and self._config.get(f"_{name}") is not None:
                raise CheckpointError(
                    f"the config sets {name}, but {self._root} holds no env_runner/{name} folder, so its steps "
                    "are unknown. Copy the whole checkpoint, or save it from an algorithm that has an env runner."
                )

    def _users_container(self) -> str | None:
        """The name of the user's MultiRLModule, if RLlib acted through one."""
        cls = None
        if decoding.find(self._container, CTOR):
            saved = decoding.load(self._container, CTOR)
            # The folder above a lone module may be that of anything else.
            if self._holds_modules or "rl_module_specs" in saved["ctor_args_and_kwargs"][1]:
                cls = saved["class"]
        if audit.is_stock_class(_CONTAINER_ROLE, cls, self._trust):
            spec = decoding.fields(self._config.get("_rl_module_spec"))
            audit.require_stock_class(_CONTAINER_ROLE, spec.get(_CONTAINER_ROLE), self._trust)
            return None
        if self._before and not self._before.maps_agents:  # A single agent's runner may have acted without it.
            audit.require_stock_class(_CONTAINER_ROLE, cls, self._trust)
        if not self._trust:
            raise UnsupportedUntrusted(
                f"the checkpoint's {_CONTAINER_ROLE} is {audit.class_path(cls)}, its author's class, and loading that "
                "runs code. If you trust the checkpoint, pass trust_code=True (--trust-code)."
            )
        return audit.class_path(cls)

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
        if self._is_early:
            raise early_module_error(folder)
        saved = decoding.load(folder, CTOR)
        kwargs = saved["ctor_args_and_kwargs"][1]
        if "observation_space" not in kwargs:
            raise early_module_error(folder)
        container = self._users_container()
        self._check_runner()
        before = []
        if self._before:
            # The module's action space is that of the first agent; the bounds that count are this agent's.
            agent = agent_id if self.agent_ids else None
            observation_space = self._before.space("observation_space", agent)
            action_space = self._before.space("action_space", agent)
            before = self._before.parts(agent_id, self.multi_agent)
        else:
            observation_space = self._module_space(folder, kwargs, "observation_space")
            action_space = self._module_space(folder, kwargs, "action_space")
        # A container's member may declare no spaces, or the output of a shared encoder as its own.
        network_space, module_actions = observation_space, action_space
        if not container or (before and kwargs["observation_space"] is not None):
            network_space = self._module_space(folder, kwargs, "observation_space")
        if not container or kwargs["action_space"] is not None:
            module_actions = self._module_space(folder, kwargs, "action_space")
        after = self._after.parts(agent_id, self.multi_agent) if self._after else []
        scaling = self._config if not self._after else {"normalize_actions": False}
        if after and after[-1].name == "NormalizeAndClipActions":
            scaling = after.pop().settings
        version = _ray_version(folder)
        settings = {"action_space": module_actions, "inference_only": bool(kwargs.get("inference_only"))}
        if container:
            network, weights = self._in_container(container, settings)
        else:
            weights = _module_weights(folder)
            network = self._network(folder, saved, network_space, settings, weights)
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

    def _module_space(self, folder: Location, kwargs: Settings, name: str) -> Space:
        trust = self._trust
        if not trust:
            return read_space(kwargs[name])
        return read_space(kwargs[name], lambda: trust.load(folder, CTOR)["ctor_args_and_kwargs"][1][name])

    def _in_container(self, label: str, settings: Settings) -> tuple[Part, Arrays]:
        """The container as a network, with the weights of all its members, since it may call any of them."""
        assert self._trust
        saved = self._trust.load(self._container, CTOR)
        args, kwargs = saved["ctor_args_and_kwargs"]
        classes = [require_class(saved["class"], label)]
        for spec in kwargs.get("rl_module_specs", {}).values():
            classes += [require_class(cls, audit.class_path(cls)) for cls in (spec.module_class, spec.catalog_class)]
        weights: Arrays = {}
        for member in self._container.folders():
            if decoding.find(member, "module_state"):
                weights |= {f"{member.name}/{name}": x for name, x in _module_weights(member).items()}
        state = None
        if decoding.find(self._container, "module_state"):
            state = self._trust.load(self._container, "module_state")
        code = UserCode(label, digest(self._container, *classes), classes[0], args, kwargs, state)
        return Part(label, {**settings, "adapter": CONTAINER}, code), weights

    def _network(self, folder: Location, saved: Settings, space: Space, settings: Settings, weights: Arrays) -> Part:
        cls: Record = saved["class"]
        kwargs = saved["ctor_args_and_kwargs"][1]
        name, catalog = built_in(cls), kwargs.get("catalog_class")
        if ".tf." in cls.name or self._config.get("framework_str", "torch") != "torch":
            raise UnsupportedError(f"{cls.label} is a TensorFlow module; only torch checkpoints are supported.")
        if cls.name == _RANDOM_MODULE_PATH:
            return Part(RANDOM_MODULE, settings)
        if name and (catalog is None or built_in(catalog)):
            model = read_module_config(kwargs["model_config"], space, weights)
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


def _module_weights(folder: Location) -> Arrays:
    return read_weights(decoding.load(folder, "module_state"), folder / "module_state")


def _ray_version(folder: Location) -> str | None:
    for name in ("metadata.json", "rllib_checkpoint.json"):
        if (folder / name).is_file():
            return json.loads((folder / name).read()).get("ray_version")
    return None
