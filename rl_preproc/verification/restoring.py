"""Restore a checkpoint into RLlib's own runner, in this process, with RLlib's code alone.

An Algorithm would start Ray, remote runners, learners and offline readers, so this takes its steps for one runner.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import gymnasium as gym
import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module import MultiRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.policy.policy import PolicySpec

from rl_preproc.checkpoints import decoding, facts, ranking, trials
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import UnsupportedError
from rl_preproc.storage import Location

# Where the runner plays and what it writes. None of these decides an action.
_IN_THIS_PROCESS = {
    "num_env_runners": 0,
    "num_envs_per_env_runner": 1,
    "gym_env_vectorize_mode": "sync",
    "remote_worker_envs": False,
    "num_gpus": 0,
    "num_gpus_per_env_runner": 0,
    "policy_map_capacity": 2**31,  # Policies beyond it go to Ray's object store.
    "restart_failed_sub_environments": False,  # It would retry for ever.
    "disable_env_checking": True,
    "render_env": False,
    "input_": "sampler",
    "output": None,
    "callbacks_class": RLlibCallback,  # Users' callbacks write files, and call actors that are gone.
    "seed": None,  # RLlib would seed the whole process.
    "log_level": None,
    "explore": False,
    "batch_mode": "complete_episodes",
    "rollout_fragment_length": 1,
}
_STOCK_RUNNERS = (SingleAgentEnvRunner, MultiAgentEnvRunner, RolloutWorker)
_PIPELINES = ("env_to_module_connector", "module_to_env_connector")
_MODULES = "learner_group/learner/rl_module"
_DEEPEST_PART = 4  # A module's folder lies this far below its algorithm's.


class RLlibCheckpoint:
    """An algorithm's checkpoint as the installed RLlib sees it."""

    def __init__(self, source: CheckpointSource, classes: Mapping[str, type]) -> None:
        self.folder = _algorithm_folder(Location.of(source))
        self._trust = Trust(classes)
        self._is_old_stack = (self.folder / "policies").is_dir()
        with self.loading():
            self.config = self._read_config(self._trust)
        self._keep_own_runner(classes)

    def _keep_own_runner(self, classes: Mapping[str, type]) -> None:
        """Naming RLlib's runner in `classes` claims that the user's changes nothing. Playing in theirs checks that."""
        others = {name: cls for name, cls in classes.items() if cls not in _STOCK_RUNNERS}
        if len(others) == len(classes):
            return
        with self.loading():
            original = self._read_config(Trust(others)).env_runner_cls
        if isinstance(original, type) and issubclass(original, EnvRunner):  # Otherwise it cannot be imported.
            vars(self.config)["env_runner_cls"] = original

    @contextmanager
    def loading(self, verb: str = "load") -> Iterator[None]:
        """Tell a failure on RLlib's side from one on ours."""
        try:
            yield
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            raise UnsupportedError(
                f"the installed Ray {ray.__version__} cannot {verb} this checkpoint{self._origin()}, so there is "
                f"nothing to compare with ({reason}). This says nothing about whether rl_preproc reads it rightly. "
                "Verify it where RLlib can restore it, with the Python version and the classes that it was trained "
                "with, or compare `predict` with actions that were logged with explore=False."
            ) from error

    def _origin(self) -> str:
        version = facts.ray_version(self.folder)
        return f" from Ray {version}" if version else ""

    def _read_config(self, trust: Trust) -> AlgorithmConfig:
        # `Trust.load` is plain unpickling, except that a class which nothing uses need not be importable.
        if self._is_old_stack:
            self._state = trust.load(self.folder, "algorithm_state")
            algorithm = self._state["algorithm_class"]
            if not hasattr(algorithm, "get_default_config"):
                raise ImportError(f"there is no algorithm {getattr(algorithm, '__name__', algorithm)} here")
            return algorithm.get_default_config().update_from_dict(self._state["config"])
        args, kwargs = trust.load(self.folder, "class_and_ctor_args")["ctor_args_and_kwargs"]
        saved = args[0] if args else kwargs["config"]
        config = AlgorithmConfig.from_state(saved) if isinstance(saved, dict) else saved
        if config.is_offline and not config.env:  # It meets an env only when it is evaluated.
            return config.get_evaluation_config_object()
        return config

    def restore(self, env: gym.Env) -> tuple[EnvRunner, MultiRLModule | None]:
        """A runner on this env and, on the new stack, the learner's modules, which have the critics."""
        config = self.config.copy(copy_frozen=False)
        for name in vars(config):
            if name.startswith("callbacks_on_"):
                setattr(config, name, None)
        vars(config).update(_IN_THIS_PROCESS)
        with self.loading():
            if self._is_old_stack:
                return self._restore_worker(config, env), None
            return self._restore_runner(config, env)

    def _restore_worker(self, config: AlgorithmConfig, env: gym.Env) -> RolloutWorker:
        _use_given_models(vars(config), self._trust.classes)
        worker = (config.env_runner_cls or RolloutWorker)(
            env_creator=lambda _: env,
            config=config,
            default_policy_class=self._state["algorithm_class"].get_default_policy_class(config),
        )
        state = self._state["worker"]
        policies = self.folder / "policies"
        saved = {name: self._trust.load(policies / name, "policy_state") for name in state["policy_ids"]}
        worker.set_state({**state, "policy_states": saved, "is_policy_to_train": None})
        for policy in worker.policy_map.values():
            policy.config["explore"] = False  # Its saved config has come back with its weights.
        return worker

    def _restore_runner(self, config: AlgorithmConfig, env: gym.Env) -> tuple[EnvRunner, MultiRLModule]:
        config.env = _class_that_gives(env)
        stock = MultiAgentEnvRunner if config.is_multi_agent else SingleAgentEnvRunner
        runner = (config.env_runner_cls or stock)(config=config, worker_index=0)
        self._restore_connectors(runner)
        spec = config.get_multi_rl_module_spec(spaces=runner.get_spaces(), inference_only=False)
        learner_module = spec.build()
        self._restore_weights(learner_module)
        # A recurrent critic's memory is carried by the runner's copy, so that needs the critic's weights too.
        has_memory = any(module.is_stateful() for module in learner_module.values())
        runner.set_state({"rl_module": learner_module.get_state(inference_only=not has_memory)})
        return runner, learner_module

    def _restore_connectors(self, runner: EnvRunner) -> None:
        for name in _PIPELINES:
            # They lie at the root if there was no local runner. An offline algorithm has only its evaluation's.
            places = (self.folder / "env_runner" / name, self.folder / name, self.folder / "eval_env_runner" / name)
            if found := next((place for place in places if place.is_dir()), None):
                runner.restore_from_path(found.path, component=name, filesystem=found.fs)

    def _restore_weights(self, modules: MultiRLModule) -> None:
        """RLlib silently keeps the random weights that a checkpoint has no name for, so they are marked first."""
        networks = {name: module for name, module in modules.items() if isinstance(module, torch.nn.Module)}
        weights = {f"{name}/{key}": x for name, module in networks.items() for key, x in module.named_parameters()}
        for x in weights.values():
            if x.is_floating_point():
                x.data.fill_(torch.nan)
        modules.restore_from_path((self.folder / _MODULES).path, filesystem=self.folder.fs)
        if missing := [name for name, x in weights.items() if x.numel() and x.isnan().all()]:
            raise ValueError(f"it found no weights for {missing[0]}")
        for module in networks.values():
            module.eval()


def _use_given_models(settings: object, classes: Mapping[str, type]) -> None:
    """Put the user's classes in place of the names that training had registered, in each policy's settings too."""
    if isinstance(settings, PolicySpec):
        settings = settings.config
    if isinstance(settings, tuple | list):
        for part in settings:
            _use_given_models(part, classes)
    if isinstance(settings, dict):
        name = settings.get("custom_model")
        if isinstance(name, str) and name in classes:
            settings["custom_model"] = classes[name]
        _use_given_models(list(settings.values()), classes)


def _class_that_gives(env: gym.Env) -> type:
    """Both of the new stack's runners can make an env from a class, but neither takes one that exists."""
    return type("MadeEnv", (), {"__new__": lambda cls, config: env})


def _algorithm_folder(source: Location) -> Location:
    """The source itself, the checkpoint that it is a part of or that it holds, or a Tune run's best."""
    folder = source
    for _ in range(_DEEPEST_PART + 1):
        is_source_or_holds_it = folder == source or source.path.startswith(_parts_of(folder))
        if is_source_or_holds_it and folder.is_dir() and decoding.find(folder, "algorithm_state"):
            return folder
        folder = folder.parent
    if source.is_dir() and trials.trial_folders(source):
        return _algorithm_folder(Location.of(ranking.best_checkpoint(source)))
    inner = source.folders() if source.is_dir() else []
    if len(inner) == 1 and decoding.find(inner[0], "algorithm_state"):  # Early versions saved into checkpoint_N.
        return inner[0]
    raise UnsupportedError(
        f"the installed Ray {ray.__version__} cannot load {source} into a runner, so there is nothing to compare "
        "with. It needs a whole algorithm's folder, with its algorithm_state file: not a lone module or policy, nor "
        "a single file from Ray 2.0 or earlier. Pass the folder that `algo.save()` wrote, if there is one."
    )


def _parts_of(folder: Location) -> tuple[str, ...]:
    return (folder / "learner_group").path, (folder / "policies").path
