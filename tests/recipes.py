"""RLlib configs for tiny policies, by name."""

import copy
import importlib.util

import numpy as np
import torch
import user_classes as user
import user_models as models
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.cql import CQLConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.iql import IQLConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.common import AddObservationsFromEpisodesToBatch
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.connectors.learner.frame_stacking import FrameStackingLearner
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule, MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from toy_envs import OrderedSamples, SpaceEnv, TeamEnv

VECTOR = Box(-3, 3, (4,))
IMAGE = Box(0, 1, (10, 10, 1))
CHOICE = Discrete(3)
PLAIN_CHOICE = Discrete(3)
PLAIN_CHOICE.n = 3  # RLlib's old LSTM no longer builds with gymnasium's NumPy integer.
LEVERS = Box(np.float32([-1, 0]), np.float32([3, 0.5]))
NESTED = Dict(
    {"b": Tuple([Discrete(3), MultiBinary(2), Box(-1, 1, (2, 2))]), "a": MultiDiscrete([2, 3]), "c": Box(0, 9, (1,))}
)
NESTED_ACTION = Dict({"move": LEVERS, "pick": Tuple([Discrete(2), MultiDiscrete([2, 3])])})
LSTM = {"use_lstm": True, "lstm_cell_size": 8}
READS_REWARD = {**LSTM, "lstm_use_prev_reward": True}
HALF = Box(np.float16([-0.25, 0]), np.float16([3, 0.5]), dtype=np.float16)
MASKED = Dict({"action_mask": Box(0, 1, (3,), np.int8), "observations": VECTOR})
ATTENTION = {
    "use_attention": True,
    "attention_dim": 8,
    "attention_num_heads": 2,
    "attention_head_dim": 4,
    "attention_memory_inference": 4,
    "attention_memory_training": 4,
    "max_seq_len": 5,
}
CURIOSITY = {"type": "Curiosity", "feature_dim": 4, "sub_exploration": {"type": "StochasticSampling"}}
SOFT_Q = {"type": "SoftQ", "temperature": 0.25}
FILTERS = {"conv_filters": [[4, [3, 3], 2], [6, [5, 5], 1, "valid"]]}


def _base(config, obs, action):
    return config.environment(SpaceEnv, env_config={"obs": obs, "action": action}).env_runners(num_env_runners=0)


def new(kind=PPOConfig, obs=VECTOR, action=CHOICE, steps=list, module=None, after=list, model=(), **settings):
    def build():
        config = _base(kind(), obs, action).update_from_dict(settings).debugging(seed=1)
        config.env_runners(
            env_to_module_connector=lambda env, spaces, device: steps(),
            module_to_env_connector=lambda env, spaces: after(),
        )
        spec = {"rl_module_spec": RLModuleSpec(module_class=module)} if module else {}
        return config.rl_module(model_config={"fcnet_hiddens": [16, 16], **dict(model)}, **spec)

    return build


def old(kind=PPOConfig, obs=VECTOR, action=CHOICE, model=(), **settings):
    def build():
        config = kind().api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
        config = _base(config, obs, action).debugging(seed=1)
        vars(config).update(copy.deepcopy(settings))
        config.training(train_batch_size=20, minibatch_size=20)
        config.model.update({"fcnet_hiddens": [16, 16], **dict(model)})
        return config.env_runners(batch_mode="complete_episodes", explore=False, rollout_fragment_length=20).resources(
            num_gpus=0
        )

    return build


def team(by_agent_filter=True, model=()):
    def build():
        config = PPOConfig().environment(TeamEnv).env_runners(num_env_runners=0).debugging(seed=1)
        if by_agent_filter:
            config.env_runners(env_to_module_connector=lambda env, spaces, device: MeanStdFilter(multi_agent=True))
        config.multi_agent(policies={"scout", "carrier"}, policy_mapping_fn=lambda agent, *_, **__: agent.split("_")[0])
        return config.rl_module(model_config={"fcnet_hiddens": [16], **dict(model)})

    return build


def team_of(container=MultiRLModule, **specs):
    def build():
        members = {"scout": RLModuleSpec(), "carrier": RLModuleSpec(), **copy.deepcopy(specs)}
        spec = MultiRLModuleSpec(multi_rl_module_class=container, rl_module_specs=members)
        trained = [name for name in ("scout", "carrier") if members[name].module_class is not RandomRLModule]
        return team(False)().multi_agent(policies_to_train=trained).rl_module(rl_module_spec=spec)

    return build


def previous(actions=1, rewards=1):
    return [PrevActionsPrevRewards(n_prev_actions=actions, n_prev_rewards=rewards), FlattenObservations()]


def _frames():
    return [FrameStackingEnvToModule(num_frames=3)]


BUFFER = {"replay_buffer_config": {"type": "MultiAgentReplayBuffer", "no_local_replay_buffer": True}}

BUILT_IN = {
    "ppo": new(),
    "box": new(action=LEVERS),
    "clipped": new(action=LEVERS, normalize_actions=False, clip_actions=True),
    "unbounded": new(action=Box(-np.inf, np.inf, (2,)), clip_actions=True),
    "float16": new(action=Dict({"half": HALF, "single": LEVERS})),
    "float16_clipped": new(action=HALF, normalize_actions=False, clip_actions=True),
    "filtered": new(action=LEVERS, steps=lambda: [MeanStdFilter(clip_by_value=1.5)]),
    "narrow": new(obs=Box(1e7, 1e7 + 1, (3,), np.float64), action=LEVERS, steps=lambda: [MeanStdFilter()]),
    "nested": new(obs=NESTED, action=NESTED_ACTION, steps=lambda: [FlattenObservations(), MeanStdFilter()]),
    "discrete_obs": new(obs=Discrete(5), action=MultiDiscrete([3, 2]), steps=lambda: [FlattenObservations()]),
    "free_log_std": new(action=LEVERS, model={"free_log_std": True, "log_std_clip_param": 0.2}),
    "options": new(
        model={
            "fcnet_activation": torch.nn.GELU,
            "fcnet_use_layernorm": True,
            "fcnet_kernel_initializer": torch.nn.init.orthogonal_,
            "head_fcnet_hiddens": [8],
            "head_fcnet_activation": "swish",
            "vf_share_layers": False,
        }
    ),
    "cnn": new(obs=IMAGE, model=FILTERS),
    "frames": new(obs=IMAGE, steps=_frames),
    "lstm": new(action=LEVERS, model=LSTM, steps=lambda: [MeanStdFilter()]),
    "lstm_cnn": new(obs=IMAGE, model={**LSTM, **FILTERS}),
    "lstm_own_critic": new(model={**LSTM, "vf_share_layers": False}),
    "lstm_previous": new(model={**LSTM, "vf_share_layers": False}, steps=previous),
    "history": new(steps=lambda: [MeanStdFilter(), *previous(3, 2)]),
    "appo": new(APPOConfig, action=LEVERS, model=LSTM, num_learners=0),
    "impala": new(IMPALAConfig, action=MultiDiscrete([3, 2]), num_learners=0),
    "marwil": new(MARWILConfig, action=LEVERS),
    "bc": new(BCConfig),
    "bc_lstm": new(BCConfig, model=LSTM),
    "cql": new(CQLConfig, action=LEVERS, lr=None),
    "iql": new(IQLConfig, action=LEVERS, lr=None),
    "dqn": new(DQNConfig),
    "dqn_atoms": new(DQNConfig, num_atoms=5),
    "dqn_lstm": new(DQNConfig, dueling=False, model=LSTM),
    "sac": new(SACConfig, action=LEVERS),
    "sac_discrete": new(SACConfig, twin_q=False),
    "old_ppo": old(action=LEVERS, observation_filter="MeanStdFilter", model={"free_log_std": True}),
    "old_nested": old(obs=Dict({"z": Discrete(3, start=1), "a": VECTOR}), action=NESTED_ACTION),
    "old_complex": old(obs=Tuple([Box(-1, 1, (2, 2)), VECTOR]), observation_filter="MeanStdFilter"),
    "old_ram": old(obs=Box(0, 255, (128,), np.uint8)),
    "old_ram_unscaled": old(obs=Box(0, 3, (128,), np.uint8), _is_atari=True),
    "old_reward_sign": old(_is_atari=True, model=READS_REWARD),
    "old_reward_whole_limit": old(clip_rewards=1, model=READS_REWARD),
    "old_reward_negative_limit": old(clip_rewards=-0.5, model=READS_REWARD),
    "old_float16": old(action=HALF),
    "old_soft_q": old(
        DQNConfig, hiddens=[8], exploration_config=SOFT_Q, categorical_distribution_temperature=2.0, **BUFFER
    ),
    "old_soft_ppo": old(exploration_config=SOFT_Q),
    "old_cnn": old(obs=Box(0, 255, (10, 10, 1), np.uint8), model={"conv_filters": [[4, [3, 3], 2], [6, [5, 5], 1]]}),
    "old_lstm": old(
        action=LEVERS, clip_rewards=0.5, model={**LSTM, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    ),
    "old_lstm_discrete": old(action=PLAIN_CHOICE, model={**LSTM, "lstm_use_prev_action": True}),
    "old_attention": old(
        clip_rewards=0.5,
        model={
            **ATTENTION,
            "attention_num_transformer_units": 2,
            "attention_use_n_prev_actions": 2,
            "attention_use_n_prev_rewards": 4,
        },
    ),
    "old_appo": old(APPOConfig),
    "old_impala": old(IMPALAConfig),
    "old_dqn": old(DQNConfig, hiddens=[8], **BUFFER),
    "old_dqn_atoms": old(DQNConfig, hiddens=[8], num_atoms=5, **BUFFER),
    "old_sac": old(SACConfig, action=LEVERS, **BUFFER),
}
if importlib.util.find_spec("ray.rllib.algorithms.tqc"):
    BUILT_IN["tqc"] = new(importlib.import_module("ray.rllib.algorithms.tqc").TQCConfig, action=LEVERS)
TEAMS = {"team": team(), "team_lstm": team(False, LSTM)}
USER_CODE = {
    "user_module": new(module=user.Linear),
    "user_branching": new(module=user.Branching),
    "user_recurrent": new(module=user.Recurrent),
    "user_masking": new(
        obs=Dict({"action_mask": Box(0.1, 1, (3,)), "observations": VECTOR}), module=ActionMaskingTorchRLModule
    ),
    "user_int8_mask": new(obs=MASKED, module=ActionMaskingTorchRLModule),
    "user_spaces": new(obs=user.Span(-3, 3, (4,)), action=user.Menu(3)),
    "user_container": team_of(user.Container),
    "user_shared_encoder": team_of(
        user.SharesEncoder,
        scout=RLModuleSpec(observation_space=VECTOR),
        carrier=RLModuleSpec(observation_space=VECTOR),
        encoder=RLModuleSpec(user.Encoder, observation_space=VECTOR, action_space=CHOICE),
    ),
    "user_old_masked": old(
        obs=MASKED, model={"custom_model": models.Masked, "custom_model_config": {"activation": torch.nn.Tanh}}
    ),
    "user_old_gru": old(action=LEVERS, model={"custom_model": models.Gru}),
    "user_old_windows": old(model={"custom_model": models.Windows}),
    "user_old_wrapped": old(
        action=PLAIN_CHOICE, model={"custom_model": models.Features, **READS_REWARD, "lstm_use_prev_action": True}
    ),
    "user_old_dqn": old(DQNConfig, hiddens=[8], model={"custom_model": models.Features}, **BUFFER),
    "user_team_action": lambda: team()().env_runners(module_to_env_connector=lambda env, spaces: user.HalvesActions()),
    "user_switches": new(module=user.Switches, action=MultiBinary(3)),
    "user_connector": new(steps=lambda: [user.Squares(), MeanStdFilter()]),
    "user_history": new(action=LEVERS, steps=lambda: [user.AddsLastStep(), MeanStdFilter()]),
    "user_batch": new(steps=lambda: [AddObservationsFromEpisodesToBatch(), user.DoublesBatch()]),
    "user_action": new(action=LEVERS, after=lambda: [user.HalvesActions()]),
}
RECIPES = {
    **BUILT_IN,
    **TEAMS,
    **USER_CODE,
    "late_filter": new(steps=lambda: [AddObservationsFromEpisodesToBatch(), MeanStdFilter()]),
    "filters_of_ray_2_42": new(
        obs=Box(0, 1, (64, 64, 1)), model={"conv_filters": [[32 * 2**i, 4, 2] for i in range(4)]}
    ),
    "old_unsorted": old(obs=Dict([("z", VECTOR), ("a", VECTOR)])),
    "old_ordered": old(obs=OrderedSamples([("z", VECTOR), ("a", VECTOR)])),
    "sac_clipped": new(SACConfig, action=Box(-0.5, 0.25, (1,)), normalize_actions=False, clip_actions=True),
    "shifted_choice": new(DQNConfig, action=Discrete(3, start=1)),
    "user_exploring": new(module=user.ExploresHotter),
    "user_runner": new(env_runner_cls=user.Runner),
    "random_carrier": team_of(carrier=RLModuleSpec(RandomRLModule)),
    "old_curiosity": old(exploration_config=CURIOSITY),
    "old_masked_dqn": old(
        DQNConfig, obs=MASKED, hiddens=[], dueling=False, model={"custom_model": models.MaskedQ}, **BUFFER
    ),
    "old_custom_sac": old(SACConfig, action=LEVERS, policy_model_config={"custom_model": models.Features}, **BUFFER),
    "bc_learner_only": new(BCConfig, _learner_connector=lambda *_: user.DoublesBatch()),
    "bc_frames": new(
        BCConfig, obs=IMAGE, steps=_frames, _learner_connector=lambda *_: FrameStackingLearner(num_frames=3)
    ),
    "ppo_learner_only": new(_learner_connector=lambda *_: user.DoublesBatch()),
    "user_counting": new(steps=lambda: [user.Counts()]),
    "user_unsaved": new(steps=lambda: [user.InheritsScale(scale=0.1)]),
    "cartpole": lambda: PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0),
}
