"""Each batched step against RLlib's own connector, over random spaces."""

from types import SimpleNamespace

import numpy as np
import torch
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given
from hypothesis import strategies as st
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter, PrevActionsPrevRewards
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action

from rl_preproc.checkpoints.description import Part, read_filter
from rl_preproc.graph.actions import ActionSteps
from rl_preproc.graph.parts import Memory
from rl_preproc.graph.steps import build_steps
from rl_preproc.spaces import leaves as leaves_of
from rl_preproc.spaces import unnest

sizes = st.integers(1, 4)
shapes = st.lists(sizes, min_size=1, max_size=3).map(tuple)
boxes = st.builds(
    lambda low, span, shape, dtype: Box(low, low + span, shape, dtype),
    st.integers(-9, 9),
    st.integers(1, 50),
    shapes,
    st.sampled_from([np.float32, np.float64]),
)
leaves = (
    boxes | sizes.map(Discrete) | st.lists(sizes, min_size=1, max_size=3).map(MultiDiscrete) | sizes.map(MultiBinary)
)


def nested(parts):
    def grow(inner):
        return st.lists(inner, min_size=1, max_size=3).map(Tuple) | st.dictionaries(
            st.sampled_from("cab"), inner, min_size=1
        ).map(Dict)

    return st.recursive(parts, grow, max_leaves=5)


def tensors(space, name, value):
    return {key: torch.tensor(np.asarray(x))[None] for key, x in unnest(space, name, value).items()}


def assert_same_over_an_episode(connector, part, space, actions=Discrete(3)):  # noqa: B008
    connector.input_action_space, connector.input_observation_space = actions, space
    (step,) = build_steps(SimpleNamespace(observation_steps=[part], observation_space=space, action_space=actions))
    state = {key: torch.tensor(x)[None] for key, x in step.initial_state().items()}
    episode, action, reward = None, 0, 0.0
    space.seed(0)
    for t in range(6):
        obs = space.sample()
        if episode is None:
            episode = SingleAgentEpisode(observations=[obs], observation_space=space, action_space=actions)
        else:
            episode.add_env_step(obs, action := t % actions.n, reward := t / 2)
        before = {"prev_action": tensors(actions, "action", action), "prev_reward": torch.tensor([reward])}
        memory = Memory(state, started=torch.tensor([float(t > 0)]), **before)
        found, state = step(tensors(space, "obs", obs), memory), memory.next_state
        batch = connector(rl_module=None, batch={}, episodes=[episode])
        expected = tree.flatten(batch["obs"] if batch else episode.get_observations(-1))
        for leaf, theirs in zip(leaves_of(step.output_space, "obs"), expected, strict=True):
            np.testing.assert_allclose(np.ravel(found[leaf.name]), np.ravel(theirs), rtol=1e-5, atol=1e-5)


@given(nested(leaves))
def test_flattening(space):
    assert_same_over_an_episode(FlattenObservations(), Part("FlattenObservations"), space)


@given(
    boxes | st.builds(lambda shape, dtype: Box(-99, 99, shape, dtype), shapes, st.sampled_from([np.int32, np.float16])),
    st.booleans(),
    st.booleans(),
    st.sampled_from([1, 10]),
)
def test_mean_std_filter(space, demean, destd, clip):
    connector = MeanStdFilter(de_mean_to_zero=demean, de_std_to_one=destd, clip_by_value=clip)
    connector.input_action_space, connector.input_observation_space = Discrete(3), space
    space.seed(1)
    connector(rl_module=None, batch={}, episodes=[SingleAgentEpisode(observations=[space.sample()]) for _ in range(9)])
    connector._update_stats = False
    assert_same_over_an_episode(connector, read_filter(connector.get_state()[None], demean, destd, clip), space)


@given(sizes, sizes, sizes, st.sampled_from([np.uint8, np.float32]))
def test_frame_stacking(height, width, frames, dtype):
    part = Part("FrameStacking", {"num_frames": frames})
    assert_same_over_an_episode(
        FrameStackingEnvToModule(num_frames=frames), part, Box(0, 255, (height, width, 1), dtype)
    )


@given(nested(leaves), st.integers(0, 3), st.integers(0, 3), sizes)
def test_previous_actions_and_rewards(space, actions, rewards, choices):
    counts = {"n_prev_actions": actions, "n_prev_rewards": rewards}
    part = Part("PrevActionsPrevRewards", counts)
    assert_same_over_an_episode(PrevActionsPrevRewards(**counts), part, space, Discrete(choices))


@given(nested(leaves).filter(lambda space: isinstance(space, Dict | Tuple)))
def test_the_old_stacks_preprocessor(space):
    theirs = get_preprocessor(space)(space)
    policy = SimpleNamespace(
        observation_steps=[Part("ObsPreprocessor")], observation_space=space, network_space=theirs.observation_space
    )
    space.seed(0)
    obs = space.sample()
    found = build_steps(policy)[0](tensors(space, "obs", obs), Memory({}))
    np.testing.assert_allclose(found["obs"][0], theirs.transform(obs), rtol=1e-6)


@given(nested(boxes | sizes.map(Discrete)), st.booleans())
def test_unsquashing_and_clipping(space, unsquash):
    steps = ActionSteps(
        SimpleNamespace(action_space=space, action_steps=[], float16_actions=(), unsquash=unsquash, clip=not unsquash),
        None,
    )
    space.seed(0)
    raw = tree.map_structure(lambda x: x / 4 if x.ndim else x, space.sample())
    expected = (unsquash_action if unsquash else clip_action)(raw, get_base_struct_from_space(space))
    for ours, theirs in zip(steps.to_env(tensors(space, "action", raw)).values(), tree.flatten(expected), strict=True):
        np.testing.assert_allclose(ours[0], theirs, rtol=1e-5, atol=1e-5)
