"""`Policy`: a checkpoint's network with the steps before and after it."""

from __future__ import annotations

import copy
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Space
from numpy.typing import ArrayLike

from rl_preproc.checkpoints import saved
from rl_preproc.checkpoints.description import AgentID, Description
from rl_preproc.checkpoints.formats import rllib_reader
from rl_preproc.checkpoints.sources import CheckpointSource, PathOrURI
from rl_preproc.errors import CheckpointError, InputError, OutputError, RLPreprocError, UntrustedCodeError
from rl_preproc.graph import names
from rl_preproc.graph.notices import without_rllib_notices
from rl_preproc.imports import paused_gc
from rl_preproc.policy import live
from rl_preproc.policy.arguments import NO_STATE
from rl_preproc.policy.loading import LoadOptions
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import Arrays, format_space
from rl_preproc.storage import Location

if TYPE_CHECKING:
    import torch
    from ray.rllib.core.rl_module import RLModule

    from rl_preproc.graph.graph import Graph
    from rl_preproc.policy.layer import PolicyLayer


class Policy:
    """A trained RLlib policy that acts as it did in RLlib with `explore=False`, and needs no cluster.

    Example:
        >>> policy = Policy.from_checkpoint("runs/ppo/checkpoint_000003")
        >>> policy.predict(observations, outputs=["action", "value"])["action"]

    Attributes:
        available_outputs: The names that `predict` and `PolicyPreprocessor` accept for this policy.
        has_memory: Whether an action depends on the earlier steps of its episode.
    """

    def __init__(self, description: Description, device: str = "cpu") -> None:
        if not isinstance(description, Description):
            raise InputError("a Policy is not built directly; call Policy.from_checkpoint or Policy.from_torch.")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device := str(device)):
            raise InputError(f"device={device!r} is not supported; use 'cpu' or 'cuda'.")
        if code := next((code for code in description.user_code if code.cls is None), None):
            raise UntrustedCodeError(
                f"this checkpoint needs its author's class {code.label}, and loading that runs code. "
                "If you trust the checkpoint, pass trust_code=True (--trust-code)."
            )
        self.description, self.device = description, device
        self._programs: dict[tuple[str, ...], Program] = {}
        self.available_outputs = self.graph.offers
        self.has_memory = bool(self.graph.initial_state)

    @classmethod
    def from_checkpoint(
        cls,
        source: CheckpointSource,
        module_id: str | None = None,
        agent_id: AgentID | None = None,
        trust_code: bool = False,
        device: str = "cpu",
        *,
        classes: Mapping[str, type] | None = None,
        accept_empty_filter: bool = False,
        skip_connectors: bool = False,
        normalize_actions: bool | None = None,
        dict_order: str | None = None,
        config: Mapping[str, object] | None = None,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> Policy:
        """Read a checkpoint as data. No Ray, env or actor starts, and without `trust_code` no code runs.

        Args:
            source: A path, URI, Ray `Checkpoint` or `best_checkpoint` result. It names an algorithm, policy
                or module folder, a single-file checkpoint, a saved policy, a stored preprocessor, or a Tune run,
                whose best checkpoint is taken.
            module_id: The module, where the checkpoint has several.
            agent_id: The agent, where filters or spaces differ by agent.
            trust_code: Build the author's own RLModule and connector classes, which runs their code.
            device: "cpu" or "cuda".
            classes: Replacements for classes that have moved, by their saved name. Needs `trust_code`.
            accept_empty_filter: Accept a MeanStdFilter that was saved with no samples.
            skip_connectors: Accept a module saved without its algorithm, whose observations may need a filter,
                or a policy trained offline through a learner step that RLlib did not save.
            normalize_actions: RLlib's setting of that name, for such a module with Box actions.
            dict_order: How the old stack flattened a Dict with unsorted keys: "sorted" if the env gave plain
                dicts, "space" if it gave OrderedDicts.
            config: The settings of the training, for a single-file checkpoint that has lost its params.pkl.
                {} means the defaults of the Ray that wrote it.
            observation_space: The env's, for a checkpoint from before Ray 1.6, which does not hold it.
            action_space: Likewise.
        """
        options = LoadOptions(
            module_id=module_id,
            agent_id=agent_id,
            trust_code=trust_code,
            device=device,
            classes=classes,
            accept_empty_filter=accept_empty_filter,
            skip_connectors=skip_connectors,
            normalize_actions=normalize_actions,
            dict_order=dict_order,
            config=config,
            observation_space=observation_space,
            action_space=action_space,
        )
        return cls(options.read_policy(options.open(source)), device)

    @classmethod
    def from_torch(
        cls,
        module: torch.nn.Module,
        observation_space: Space,
        action_space: Space,
        device: str = "cpu",
        *,
        env_id: str | None = None,
        env_config: Mapping[str, object] | None = None,
    ) -> Policy:
        """Make a policy of a copy of any torch module, in eval mode.

        Example:
            >>> Policy.from_torch(torch.nn.Linear(4, 2), env.observation_space, env.action_space).save("linear")

        Args:
            module: Takes N raw observations: a tensor, or a dict or tuple of them. For Discrete and MultiDiscrete
                actions it returns (N, choices) logits, parts side by side. For a Box it returns the action as the env
                receives it, which is neither scaled nor clipped.
            observation_space: What the env gives.
            action_space: Discrete, MultiDiscrete, or a Box of floats.
            device: "cpu" or "cuda".
            env_id: The gymnasium id that `evaluate` and `rollouts` use by default.
            env_config: The arguments of that env.
        """
        from rl_preproc.policy.from_torch import describe_module

        return cls(describe_module(module, observation_space, action_space, env_id, env_config), device)

    @cached_property
    def graph(self) -> Graph:
        return build_graph(self.description)

    @cached_property
    def module(self) -> RLModule:
        """A copy of the torch RLModule, on the CPU. It takes observations that have been through the steps.

        Training it leaves the policy as it was; `layer` is the way to fine-tune. For a policy from `from_torch` it
        is a plain torch module, whose weights have the original's names.
        """
        return build_graph(self.description).network.module

    def layer(self, outputs: str | Sequence[str] = ("embedding",), trainable: bool = False) -> PolicyLayer:
        """The policy as a differentiable `torch.nn.Module` with weights of its own, on the CPU until it is moved.

        Example:
            >>> policy.layer(["embedding"])(obs)["embedding"]

        Args:
            outputs: Names from `available_outputs`.
            trainable: Whether the weights that these outputs depend on require gradients. Gradients reach the
                observations either way. `layer.to_policy()` turns the trained weights into a new policy.
        """
        from rl_preproc.policy.layer import PolicyLayer

        return PolicyLayer(self.description, names.checked(outputs, self.available_outputs), trainable, self.device)

    def _warn_of_a_trained_module(self) -> None:
        if "module" not in vars(self):
            return
        own = self.graph.network.module.state_dict()
        if not all(x.cpu().equal(own[name]) for name, x in self.module.state_dict().items() if name in own):
            warnings.warn(
                "policy.module is a copy, and the changes to its weights are not stored. To fine-tune, train "
                "layer = policy.layer(outputs, trainable=True), and store layer.to_policy().",
                stacklevel=3,
            )

    @property
    def observation_space(self) -> Space:
        """What the env gives, before any connector."""
        return self.description.observation_space

    @property
    def action_space(self) -> Space:
        return self.description.action_space

    @property
    def env_id(self) -> str | None:
        """The env that the policy names, if it names one."""
        return self.description.env_id

    @property
    def env_config(self) -> dict[str, object] | None:
        """That env's arguments, or None where they are not known in full."""
        return copy.deepcopy(self.description.env_config)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, steps and spaces."""
        return saved.fingerprint(self.description)

    def program(self, outputs: str | Sequence[str]) -> Program:
        """The policy compiled for these outputs; compiled once."""
        key = (outputs,) if isinstance(outputs, str) else tuple(outputs)
        if key not in self._programs:
            from rl_preproc.runtime.compiler import compile_program

            self._programs[key] = compile_program(self.graph, names.checked(key, self.available_outputs), self.device)
        return self._programs[key]

    def table_program(self, outputs: Sequence[str]) -> Program:
        """`program`, with the faster way through a long episode that only logged steps allow."""
        program = self.program(outputs)
        if program.initial_state and not program.episode_runner and self.device == "cpu":
            from rl_preproc.runtime.compiler import compile_for_one_episode

            program = replace(program, episode_runner=compile_for_one_episode(self.graph, tuple(program.outputs)))
            self._programs[tuple(outputs)] = program
        return program

    def predict(
        self,
        obs: live.Batch,
        outputs: str | Sequence[str] = ("action",),
        *,
        state: Arrays | None = NO_STATE,
        prev_action: live.Batch | None = None,
        prev_reward: ArrayLike | None = None,
        action: live.Batch | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Compute outputs for a batch of N raw observations.

        Args:
            obs: An array of shape (N, *space.shape), or a dict or tuple of them for a Dict or Tuple space.
            outputs: Names from `available_outputs`.
            state: For a policy with memory, where the rows are one step of N episodes: None at their
                start, and then the "state" of the last result.
            prev_action: What the env received a step ago, if that was not the policy's own `action`.
                It is required beside `sampled_action`, for a policy that reads it.
            prev_reward: The reward that followed it, shape (N,), for a policy that reads rewards.
            action: The actions whose `logp` or `q_logged` is wanted.
            seed: Makes `sampled_action` repeat for the same batch. Without it each call draws afresh.

        Returns:
            An array with N rows for each output, nested like its space; with memory also "state".
        """
        program = self.program(outputs)
        return live.predict(
            program, obs, state=state, prev_action=prev_action, prev_reward=prev_reward, action=action, seed=seed
        )

    def initial_state(self, rows: int) -> Arrays:
        """The state of episodes at their start. Copy rows of it into a running state to reset them."""
        return {key: np.repeat(x[None], rows, 0) for key, x in self.graph.initial_state.items()}

    def save(self, folder: PathOrURI) -> None:
        """Write the policy as JSON and safetensors, which `from_checkpoint` opens. No pickle, no code."""
        if rllib_reader(target := Location.of(folder)):
            raise OutputError(
                f"{target} is an RLlib checkpoint, which a saved policy would hide. Choose another folder."
            )
        self._warn_of_a_trained_module()
        saved.write(self.description, target)

    def export(self, file: PathOrURI, outputs: str | Sequence[str] = ("action",)) -> bytes:
        """Write one checked ONNX file that leads from raw observation to env action, and return its content."""
        from rl_preproc.runtime.compiler import to_onnx

        target = Location.of(file).free_for(".onnx")
        self._warn_of_a_trained_module()
        model = to_onnx(self.graph, names.checked(outputs, self.available_outputs))
        target.replace(model)
        return model

    def __getstate__(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key not in ("graph", "module")}

    def __repr__(self) -> str:
        name = self.description.algorithm or self.description.network.name
        return f"Policy({name}, {format_space(self.observation_space)} -> {format_space(self.action_space)})"


@paused_gc()
def build_graph(description: Description) -> Graph:
    """A graph with weights of its own."""
    from rl_preproc.graph.graph import Graph
    from rl_preproc.graph.torch_state import default_torch_state

    try:
        with default_torch_state(), without_rllib_notices():
            return Graph(description)
    except RLPreprocError:
        raise
    except Exception as error:
        parts = [code.label for code in description.user_code] or [description.network.name]
        raise CheckpointError(
            f"cannot build and run {', '.join(parts)} from what was saved: {type(error).__name__}: {error}"
        ) from error
