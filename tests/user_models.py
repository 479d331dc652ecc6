"""The kinds of TorchModelV2 that users write for the old stack."""

import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.dqn.dqn_torch_model import DQNTorchModel
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.recurrent_net import RecurrentNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from ray.rllib.policy.view_requirement import ViewRequirement


class Masked(TorchModelV2, torch.nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, activation=torch.nn.Identity):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        torch.nn.Module.__init__(self)
        seen = obs_space.original_space["observations"]
        self.inner = FullyConnectedNetwork(seen, action_space, num_outputs, model_config, name)
        self.activation = activation()

    def forward(self, input_dict, state, seq_lens):
        logits, _ = self.inner({"obs": input_dict["obs"]["observations"]})
        return self.activation(logits) + input_dict["obs"]["action_mask"].log().clamp(min=-1e9), state

    def value_function(self):
        return self.inner.value_function()


class MaskedQ(DQNTorchModel):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **kwargs):
        super().__init__(obs_space, action_space, num_outputs, model_config, name, **kwargs)
        self.q = torch.nn.Linear(4, num_outputs)

    def forward(self, input_dict, state, seq_lens):
        return self.q(input_dict["obs"]["observations"]) - 100 * (1 - input_dict["obs"]["action_mask"]), state


class Features(TorchModelV2, torch.nn.Module):
    """For RLlib to wrap in an LSTM, in attention or in DQN's heads."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        torch.nn.Module.__init__(self)
        self.num_outputs = num_outputs or 6
        self.layer = torch.nn.Linear(obs_space.shape[0], self.num_outputs)

    def forward(self, input_dict, state, seq_lens):
        return self.layer(input_dict["obs_flat"]).tanh(), state


class Gru(RecurrentNetwork, torch.nn.Module):
    """Starts from a state that is not zero, and reads the previous reward."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        torch.nn.Module.__init__(self)
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.gru = torch.nn.GRU(obs_space.shape[0], 5, batch_first=True)
        self.pi, self.vf = torch.nn.Linear(5, num_outputs), torch.nn.Linear(5, 1)
        self.view_requirements["prev_rewards"] = ViewRequirement("rewards", shift=-1)

    def get_initial_state(self):
        return [torch.full((5,), 0.5)]

    def forward(self, input_dict, state, seq_lens):
        input_dict["obs_flat"] = input_dict["obs_flat"] + input_dict["prev_rewards"][:, None]
        return super().forward(input_dict, state, seq_lens)

    def forward_rnn(self, inputs, state, seq_lens):
        self.features, h = self.gru(inputs, state[0].unsqueeze(0))
        return self.pi(self.features), [h.squeeze(0)]

    def value_function(self):
        return self.vf(self.features).reshape(-1)


class Windows(TorchModelV2, torch.nn.Module):
    """Declares its own views of earlier steps, as RLlib's frame stacking example does."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        torch.nn.Module.__init__(self)
        self.pi, self.vf = torch.nn.Linear(18, num_outputs), torch.nn.Linear(18, 1)
        self.view_requirements |= {
            "frames": ViewRequirement("obs", shift="-2:0", space=obs_space),
            "moves": ViewRequirement("actions", shift="-3:-1", space=action_space),
            "gains": ViewRequirement("rewards", shift="-3:-1", space=Box(-9, 9, ())),
        }

    def forward(self, input_dict, state, seq_lens):
        self.seen = torch.cat([input_dict[key].float().flatten(1) for key in ("frames", "moves", "gains")], 1)
        return self.pi(self.seen), state

    def value_function(self):
        return self.vf(self.seen).squeeze(1)
