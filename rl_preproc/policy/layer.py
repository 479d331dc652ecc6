"""`PolicyLayer`: a policy as a differentiable part of a torch model."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import InputError, UnsupportedError
from rl_preproc.graph import names
from rl_preproc.graph.graph import Graph
from rl_preproc.graph.parts import TensorsByName
from rl_preproc.graph.torch_modes import InFloat64, KeepGradients
from rl_preproc.graph.torch_state import default_torch_state
from rl_preproc.policy import arguments, layer_inputs
from rl_preproc.policy.arguments import NO_STATE, REWARD
from rl_preproc.policy.policy import Policy, build_graph
from rl_preproc.spaces import Arrays, leaves, nest

_PROBED_ROWS = 17
_SMALLEST_NOISE = 2.0**-24


class PolicyLayer(torch.nn.Module):
    """What `Policy.layer` returns: raw observations to a dict of outputs, as in `predict`, with weights of its own.

    Example:
        >>> layer = policy.layer(["embedding"], trainable=True)
        >>> head(layer(obs)["embedding"]).sum().backward()
        >>> layer.to_policy().save("tuned")
    """

    def __init__(self, description: Description, outputs: tuple[str, ...], trainable: bool, policy_device: str) -> None:
        super().__init__()
        for part in (*description.observation_steps, *description.action_steps):
            if part.code:
                raise UnsupportedError(
                    f"the connector {part.name} is Python code, which gradients cannot pass. Compute the outputs "
                    "beforehand with PolicyPreprocessor, or train on its 'processed_obs' with policy.module."
                )
        self.outputs = outputs
        self._description, self._policy_device = description, policy_device
        self._device, self._dtype = torch.device("cpu"), torch.float32
        self.graph = _graph_for_layer(description)
        self._float32 = {name for name, x in _tensors(self.graph).items() if x.dtype == torch.float32}
        with default_torch_state():
            self._start, reached = self._probe()
        if trainable and not reached:
            raise InputError(
                f"trainable is True, but no weight has a gradient from {list(outputs)}. A chosen action has none; ask "
                "for 'dist_inputs', 'logp' or 'q_values' where the policy offers them."
            )
        # DDP waits for a gradient of every weight that requires one, so an unused critic must not.
        for name, weight in self.graph.network.named_parameters():
            weight.requires_grad_(trainable and name in reached)
        self.train()

    def _probe(self) -> tuple[Arrays, set[str]]:
        """The state that these outputs carry from step to step, and the names of the weights that they depend on."""
        network = self.graph.network
        weights = {name: network.get_parameter(name).requires_grad_() for name in network.trainable}
        feed = self._example(_PROBED_ROWS)
        try:
            with torch.enable_grad():
                found = self._compute(feed)
        except RuntimeError as error:
            raise self._no_gradient(str(error).partition("\n")[0]) from error
        scores = {
            name: x
            for name, x in found.items()
            if x.is_floating_point() and not name.startswith((names.STATE_OUT, "processed_obs"))
        }
        tracked = [x for x in scores.values() if x.requires_grad]
        if self._description.user_code and weights and len(tracked) < len(scores):
            raise self._no_gradient("it detaches an output, or computes it outside torch")
        reached = set()
        if tracked and weights:
            ones = [torch.ones_like(x) for x in tracked]
            gradients = torch.autograd.grad(tracked, list(weights.values()), ones, allow_unused=True)
            reached = {name for name, gradient in zip(weights, gradients) if gradient is not None}

        start = {key: x for key, x in self.graph.initial_state.items() if names.STATE_OUT + key in found}
        for step in self.graph.steps:
            if step.key in start and start[step.key].dtype.kind != "f":  # Stacked pixels may have a gradient.
                start[step.key] = start[step.key].astype(np.float32)
        return start, reached

    def _no_gradient(self, reason: str) -> UnsupportedError:
        network = self._description.network
        label = network.code.label if network.code else network.name
        return UnsupportedError(
            f"gradients cannot pass through {label}: {reason}. Compute the outputs beforehand with PolicyPreprocessor."
        )

    def _example(self, rows: int) -> TensorsByName:
        feed = self.graph.example(rows, self.outputs)
        return {name: torch.tensor(x, device=self._device) for name, x in feed.items()}

    def initial_state(self, rows: int) -> dict[str, torch.Tensor]:
        """The state of episodes at their start, on the layer's device. It is empty for a policy without memory."""
        state = {key: torch.tensor(x, device=self._device) for key, x in self._start.items()}
        return {key: self._widened(x).expand(rows, *x.shape).clone() for key, x in state.items()}

    def forward(
        self,
        obs: object,
        *,
        state: TensorsByName | None = NO_STATE,
        prev_action: object = None,
        prev_reward: object = None,
        action: object = None,
    ) -> dict[str, Any]:
        """Compute the outputs for N raw observations. The arguments are those of `Policy.predict`, as tensors.

        Returns:
            A tensor with N rows for each output, nested like its space; with memory also "state".
        """
        graph, policy = self.graph, self.graph.policy
        filters_first = len(graph.steps) > 0 and graph.steps[0].wants_float64
        precise = filters_first or self._dtype == torch.float64
        feed = layer_inputs.read(leaves(policy.observation_space, "obs"), obs, "obs", self._device, precise)
        rows = next(iter(feed.values())).shape[0]
        arguments.check_action(self.outputs, action)
        if action is not None:
            feed |= self._read_action(action, names.LOGGED_ACTION, "action")
        if self._start:
            feed |= self._read_memory(rows, state, prev_action, prev_reward)
        else:
            arguments.refuse_history(state, prev_action, prev_reward)
        if graph.needs_noise(self.outputs):
            noise = torch.rand(rows, graph.network.distribution.width, dtype=torch.float32, device=self._device)
            feed[names.NOISE] = noise.clamp(min=_SMALLEST_NOISE)
        arguments.check_rows(feed, rows)

        if rows == 0:  # RLlib's models cannot take an empty batch.
            found = {name: x[:0] for name, x in self._compute(self._example(1)).items()}
        else:
            found = self._compute(feed)
        return self._nested(found)

    def _read_action(self, action: object, name: str, label: str) -> TensorsByName:
        parts = leaves(self.graph.policy.action_space, name)
        return layer_inputs.read(parts, action, label, self._device, self._dtype == torch.float64)

    def _read_memory(
        self, rows: int, state: TensorsByName | None, prev_action: object, prev_reward: object
    ) -> TensorsByName:
        arguments.require_state(state)
        initial = self.initial_state(rows)
        feed = layer_inputs.read_state(initial, initial if state is None else state, self._device)
        started = None if state is None else feed.get(names.STATE_IN + "started")
        if self.graph.needs_prev_action:
            arguments.check_prev_action(self.outputs, prev_action, started)
            if prev_action is not None:
                feed |= self._read_action(prev_action, names.PREV_ACTION, "prev_action")
        if self.graph.needs_prev_reward:
            arguments.check_prev_reward(prev_reward, started)
            reward = torch.zeros(rows) if prev_reward is None else prev_reward
            feed |= layer_inputs.read(REWARD, reward, "prev_reward", self._device, self._dtype == torch.float64)
        return feed

    def _widened(self, x: torch.Tensor) -> torch.Tensor:
        return x.double() if self._dtype == torch.float64 and x.is_floating_point() else x

    def _compute(self, feed: TensorsByName) -> TensorsByName:
        with ExitStack() as modes:
            if self._dtype == torch.float64:
                modes.enter_context(InFloat64())
            if self._description.user_code and torch.is_grad_enabled():
                modes.enter_context(KeepGradients())
            return self.graph({name: self._widened(x) for name, x in feed.items()}, self.outputs)

    def _nested(self, found: TensorsByName) -> dict[str, Any]:
        state = {key: found.pop(names.STATE_OUT + key) for key in self._start}
        if self._dtype != torch.float32:
            found = {name: x.to(self._dtype) if x.is_floating_point() else x for name, x in found.items()}
        result = {}
        for name in self.outputs:
            space = self.graph.processed_space if name == "processed_obs" else self.graph.policy.action_space
            result[name] = found[name] if name in found else nest(space, name, found)
        return {**result, "state": state} if state else result

    def to_policy(self) -> Policy:
        """A new `Policy` with the layer's present weights. Further training does not change it."""
        weights = dict(self._description.weights)
        for name, tensor in self.graph.network.saved_weights().items():
            if name in weights:
                weights[name] = tensor.detach().cpu().numpy().astype(weights[name].dtype)
        policy = Policy(replace(self._description, weights=weights), self._policy_device)
        stored = _tensors(policy.graph)
        for name, tensor in _tensors(self.graph).items():
            if not name.startswith("network.") and not tensor.cpu().to(stored[name].dtype).equal(stored[name]):
                raise InputError(
                    f"the layer's {name}, a filter's statistic or an action's bound, is not its policy's, as after "
                    "loading the state_dict of another policy's layer. Make the layer from that policy."
                )
        return policy

    def train(self, mode: bool = True) -> PolicyLayer:
        """The answers are `predict`'s in either mode: no dropout, and no statistics that move."""
        super().train(mode)
        if self._description.user_code:
            self.graph.eval()
        for part in self.graph.modules():
            if isinstance(part, torch.nn.RNNBase):  # cuDNN gives gradients only in training mode.
                part.training, part.dropout = True, 0.0
        return self

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> PolicyLayer:
        """Follow `.to`, `.double` and `.half`, but never make a weight or a filter's mean narrower than it was."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(moved, recurse)
        target = fn(torch.zeros(1, dtype=self._dtype, device=self._device))
        self._device, self._dtype = target.device, target.dtype
        dtype = torch.promote_types(self._dtype, torch.float32)
        for name, tensor in _tensors(self.graph).items():
            if name in self._float32 and tensor.dtype != dtype:
                gradient, tensor.grad = tensor.grad, None
                tensor.data = tensor.data.to(dtype)
                tensor.grad = None if gradient is None else gradient.to(dtype)
        return self

    def __getstate__(self) -> dict[str, Any]:
        # RLlib's models hold generated classes, closures and their last activations, so a copy builds its own.
        return {**super().__getstate__(), "_modules": {}, "_tensors": _tensors(self.graph)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("_tensors")
        super().__setstate__(state)
        self.graph = _graph_for_layer(self._description)
        for name, tensor in tensors.items():  # The very objects, which an optimiser in the same pickle refers to.
            owner, _, attribute = name.rpartition(".")
            setattr(self.graph.get_submodule(owner), attribute, tensor)
            self._device = tensor.device  # torch.load may have mapped it.
        self.train(self.training)

    def __repr__(self) -> str:
        trained = sum(weight.numel() for weight in self.parameters() if weight.requires_grad)
        return f"PolicyLayer(outputs={list(self.outputs)}, {trained:,} trainable weights)"


def _graph_for_layer(description: Description) -> Graph:
    graph = build_graph(description)
    graph.network.register_forward_hook(_in_full_precision)
    return graph


def _in_full_precision(network: torch.nn.Module, args: object, found: TensorsByName) -> TensorsByName:
    """Autocast may speed the network up, but 16 bits are too few for log-probabilities and unsquashing."""
    return {name: x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for name, x in found.items()}


def _tensors(graph: Graph) -> dict[str, torch.Tensor]:
    return dict([*graph.named_parameters(remove_duplicate=False), *graph.named_buffers(remove_duplicate=False)])
