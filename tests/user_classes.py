"""The kinds of class that users write."""

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module.observation_preprocessor import SingleAgentObservationPreprocessor
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner


class Linear(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.pi = torch.nn.Linear(self.observation_space.shape[0], 3)
        self.vf = torch.nn.Linear(self.observation_space.shape[0], 1)

    def _forward(self, batch, **kwargs):
        return {"action_dist_inputs": self.pi(batch["obs"])}

    def compute_values(self, batch, embeddings=None):
        return self.vf(batch["obs"]).squeeze(-1)


class Branching(Linear):
    """Takes a branch that random rows near zero never do."""

    def _forward(self, batch, **kwargs):
        logits = self.pi(batch["obs"])
        return {"action_dist_inputs": torch.stack([-x if o[0] > 2.5 else x for x, o in zip(logits, batch["obs"])])}


class Recurrent(Linear):
    def setup(self):
        super().setup()
        self.gru = torch.nn.GRU(4, 4, batch_first=True)

    def get_initial_state(self):
        return {"h": np.full(4, 0.5, np.float32)}

    def _forward(self, batch, **kwargs):
        features, h = self.gru(batch["obs"], batch["state_in"]["h"].unsqueeze(0))
        return {"action_dist_inputs": self.pi(features), "state_out": {"h": h.squeeze(0)}}


class Switches(Linear):
    def _forward(self, batch, **kwargs):
        return {"actions": (self.pi(batch["obs"]) > 0).to(torch.int8)}


class ExploresHotter(Linear):
    def _forward_exploration(self, batch, **kwargs):
        return {"action_dist_inputs": self.pi(batch["obs"]) / 5}


class Container(MultiRLModule):
    def _forward_inference(self, batch, **kwargs):
        return {key: self[key].forward_inference({"obs": part["obs"] / 2}) for key, part in batch.items()}


class Encoder(TorchRLModule):
    def setup(self):
        self.layer = torch.nn.Linear(3, 4)


class SharesEncoder(MultiRLModule):
    def _forward_inference(self, batch, **kwargs):
        encoded = {key: self["encoder"].layer(part["obs"][:, :3]) for key, part in batch.items()}
        return {key: self[key].forward_inference({"obs": x}) for key, x in encoded.items()}

    _forward_exploration = _forward_inference


class Span(gym.spaces.Box):
    pass


class Menu(gym.spaces.Discrete):
    pass


class Runner(SingleAgentEnvRunner):
    pass


class Squares(SingleAgentObservationPreprocessor):
    def recompute_output_observation_space(self, input_observation_space, input_action_space):
        return gym.spaces.Box(-np.inf, np.inf, (2 * input_observation_space.shape[0],))

    def preprocess(self, observation, episode):
        return np.concatenate([observation, observation**2])


class AddsLastStep(SingleAgentObservationPreprocessor):
    def preprocess(self, observation, episode):
        if len(episode) == 0:
            return observation
        return (observation + 0.5 * episode.get_observations(-2) + episode.get_rewards(-1)).astype(np.float32)


class Counts(SingleAgentObservationPreprocessor):
    seen = 0

    def preprocess(self, observation, episode):
        self.seen += 1
        return observation + np.float32(self.seen / 100)


class HalvesActions(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        self.foreach_batch_item_change_in_place(batch, "actions", lambda x, *_: x / 2 if x.ndim else x)
        return batch


class DoublesBatch(ConnectorV2):
    def __call__(self, *, batch, **kwargs):
        if "obs" in batch:
            self.foreach_batch_item_change_in_place(batch, "obs", lambda x, *_: 2 * x)
        return batch


class Scales(SingleAgentObservationPreprocessor):
    def __init__(self, input_observation_space=None, input_action_space=None, scale=1.0):
        super().__init__(input_observation_space, input_action_space)
        self.scale = scale

    def preprocess(self, observation, episode):
        return observation * self.scale


class InheritsScale(Scales):
    pass
