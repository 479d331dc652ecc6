from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from ray.rllib.core.rl_module.apis import TargetNetworkAPI, ValueFunctionAPI

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.discovery import USER_CODE
from rl_preproc.graph.distributions import Distribution, Gaussian, SquashedGaussian, UserDistribution
from rl_preproc.graph.networks import load_weights
from rl_preproc.graph.networks.rl_module import RLModuleNetwork
from rl_preproc.graph.parts import Memory, TensorsByName, narrowed
from rl_preproc.spaces import Arrays, unnest

_BOX = {"TorchDiagGaussian": Gaussian, "TorchSquashedGaussian": SquashedGaussian}
_OUTPUTS = {"action_dist_inputs": "dist_inputs", "embeddings": "embedding", "qf_preds": "q_values"}


def require_torch(module: object, label: str) -> None:
    if not isinstance(module, torch.nn.Module):
        raise UnsupportedError(
            f"{label} is not a TorchRLModule, which is not supported. The checkpoint's other modules still load: "
            "pass agent_id or module_id, or a dict of policies by agent."
        )


def load_module_weights(module: torch.nn.Module, weights: Arrays) -> None:
    if isinstance(module, TargetNetworkAPI) and set(weights) - set(module.state_dict()):
        module.make_target_networks()
    load_weights(module, weights)


class UserModule(RLModuleNetwork):
    """A user's own RLModule or catalog, called only through RLlib's public methods."""

    rllib_names = (USER_CODE,)

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        code = policy.network.code
        assert code
        self.label, self.action_space = code.label, policy.action_space
        self.build_module(policy)
        # The first run shows which of the others the module really returns.
        self.offers = {"dist_inputs", "embedding", "q_values"}
        if self.has_critic(policy):
            self.offers.add("value")

    def build_module(self, policy: Description) -> None:
        code = policy.network.code
        assert code
        self.module = code.cls(*code.args, **code.kwargs)
        require_torch(self.module, self.label)
        load_module_weights(self.module, policy.weights)

    def has_critic(self, policy: Description) -> bool:
        return isinstance(self.module, ValueFunctionAPI) and not policy.network.settings["inference_only"]

    def infer(self, batch: TensorsByName) -> TensorsByName:
        return self.module.forward_inference(batch)

    def explore(self, batch: TensorsByName) -> TensorsByName:
        return self.module.forward_exploration(batch)

    def _distribution(self, greedy_inputs: torch.Tensor, batch: TensorsByName) -> Distribution | UserDistribution:
        cls = self.module.get_inference_action_dist_cls()
        is_rllibs = cls.__module__.startswith("ray.") and cls.__name__ in (*_BOX, "TorchCategorical")
        if is_rllibs and self._explores_with(cls, greedy_inputs, batch):
            return Distribution(self.action_space, _BOX.get(cls.__name__, Gaussian))
        return UserDistribution(self.action_space, cls)

    def _explores_with(self, cls: type, greedy_inputs: torch.Tensor, batch: TensorsByName) -> bool:
        """Whether RLlib's samples came from the distribution whose mode is the greedy action."""
        try:
            with torch.random.fork_rng(devices=[]):
                saw = self.explore(batch)
            exploring = self.module.get_exploration_action_dist_cls()
        except Exception:  # A module that was written only to act greedily has no other distribution.
            return True
        inputs = saw.get("action_dist_inputs")
        return exploring is cls and inputs is not None and torch.allclose(inputs, greedy_inputs, atol=1e-6)

    def forward(self, obs: Any, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        def batch() -> TensorsByName:  # A new one for each call, since modules take theirs apart.
            return self.batch(narrowed(obs), memory, self.module)

        saw = self.infer(batch())
        kept = {_OUTPUTS.get(key, key): saw[key] for key in (*_OUTPUTS, "actions", "state_out") if key in saw}
        if "value" in wanted and "value" in self.offers:
            kept["value"] = self.module.compute_values(batch())
        result = self.unbatch(kept, memory)
        if "actions" in result:
            result |= unnest(self.action_space, "action", result.pop("actions"))
        elif "dist_inputs" not in result:
            raise UnsupportedError(f"{self.label} returns {list(saw)}; expected actions or action_dist_inputs.")
        elif self.distribution is None:
            self.distribution = self._distribution(saw["action_dist_inputs"], batch())
        self.offers &= {*result, "value"}
        return result
