"""Every setting and saved class is applied, known to be harmless, or refused by name."""

import inspect
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import ray.rllib.utils.exploration as explorations
import user_classes
from ray import cloudpickle
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from rllib_oracle import LOGGED, assert_matches

from rl_preproc import Policy, PolicyPreprocessor, UnsupportedError
from rl_preproc.checkpoints import audit, known_settings
from rl_preproc.graph.graph import Graph

DATA = Path(__file__).parent / "data"
MODULES = "learner_group/learner/rl_module"
POLICY_STATE = "policies/default_policy/policy_state.pkl"


@pytest.fixture
def changed(case, tmp_path):
    """Gives a copy of a checkpoint whose config has other values."""

    def get(name, ray_version=None, **settings):
        folder = Path(shutil.copytree(case(name).path, tmp_path / name, dirs_exist_ok=True))
        is_old = (folder / POLICY_STATE).exists()
        file = folder / (POLICY_STATE if is_old else "class_and_ctor_args.pkl")
        content = pickle.loads(file.read_bytes())
        config = content["policy_spec"]["config"] if is_old else content["ctor_args_and_kwargs"][0][0]
        config.update(settings)
        file.write_bytes(cloudpickle.dumps(content))
        if ray_version:
            for file in folder.rglob("*.json"):
                file.write_text(json.dumps({"ray_version": ray_version}))
        return folder

    return get


def acts_as_in_rllib(source, case, **options):
    pre = PolicyPreprocessor(source, outputs=["action", "dist_inputs", "value"], **LOGGED, **options)
    assert_matches(pre.transform_batch(case.golden))
    return True


def arguments(cls):
    parameters = inspect.signature(getattr(cls, "func", cls)).parameters.values()
    return {one.name for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}


def test_every_setting_of_the_installed_ray_is_classified():
    old_model, new_model, *by_algorithm = audit.installed_defaults()
    algorithms, models = by_algorithm[::2], [old_model, new_model, *by_algorithm[1::2]]
    assert len(algorithms) >= 9
    assert {key for config in algorithms for key in config} - known_settings.ALGORITHM == set()
    models += [config[key] for config in algorithms for key in config if key.endswith("_model_config")]
    shaping = {key for model in models if model for key in model if "initializer" not in key}
    assert shaping - known_settings.MODEL == set()


def test_every_exploration_of_the_installed_ray_is_classified():
    assert set(explorations.__all__) == known_settings.EXPLORATIONS | known_settings.REFUSED_EXPLORATIONS
    taken = {key for name in known_settings.EXPLORATIONS for key in arguments(getattr(explorations, name))}
    from_the_policy = arguments(explorations.Exploration)
    assert taken - from_the_policy - known_settings.EXPLORATION == set()


def test_every_argument_of_a_supported_connector_is_classified():
    connectors = [
        env_to_module.FlattenObservations,
        env_to_module.MeanStdFilter,
        env_to_module.PrevActionsPrevRewards,
        FrameStackingEnvToModule,
        module_to_env.NormalizeAndClipActions,
    ]
    taken = {key for cls in connectors for key in arguments(cls) if not key.startswith("input_")}
    assert taken - known_settings.CONNECTOR == set()


@pytest.mark.parametrize("name", ["ppo", "old_appo"])
def test_an_unlisted_key_is_refused_only_where_rllib_may_have_read_it(case, changed, name):
    for version in ("2.45.0", "3.0.0.dev0"):
        assert acts_as_in_rllib(changed(name, version, my_note="x"), case(name))
    assert acts_as_in_rllib(changed(name, "2.999.0", invert_actions=False), case(name))
    with pytest.raises(UnsupportedError, match=r"Ray 2\.999\.0.*'invert_actions'"):
        Policy.from_checkpoint(changed(name, "2.999.0", invert_actions=True))


def test_a_newer_installed_ray_tells_its_own_keys_from_the_users(case, changed, monkeypatch):
    monkeypatch.setattr(known_settings, "NEWEST_RAY", (2, 0))
    monkeypatch.setattr(known_settings, "ALGORITHM", known_settings.ALGORITHM - {"kl_target"})
    assert acts_as_in_rllib(changed("ppo", my_note="x"), case("ppo"))
    with pytest.raises(UnsupportedError, match="'kl_target'"):
        Policy.from_checkpoint(changed("ppo", kl_target=5))


def test_a_users_container_needs_trust_from_every_folder(case, tmp_path):
    root = Path(case("user_container").path)
    alone = shutil.copytree(root / MODULES, tmp_path / "alone")
    for source in (root, root / MODULES / "scout", alone, alone / "scout"):
        with pytest.raises(UnsupportedError, match=r"multi_rl_module_class is user_classes\.Container.*trust_code"):
            Policy.from_checkpoint(source, "scout")
        assert Policy.from_checkpoint(source, "scout", trust_code=True, skip_connectors=True).description.user_code
    assert Policy.from_checkpoint(root, "scout", trust_code=True, classes={"Container": MultiRLModule})


def test_a_users_env_runner_is_refused_until_it_is_said_to_act_like_rllibs(case, changed):
    for source in (case("user_runner").path, changed("user_runner", env_runner_cls=None)):
        with pytest.raises(UnsupportedError, match=r"env_runner_cls is user_classes\.Runner"):
            Policy.from_checkpoint(source, trust_code=True)
        assert acts_as_in_rllib(source, case("user_runner"), trust_code=True, classes={"Runner": SingleAgentEnvRunner})
    assert acts_as_in_rllib(changed("ppo", env_runner_cls=SingleAgentEnvRunner), case("ppo"))


@pytest.mark.parametrize(
    "settings",
    [
        {"env_runner_cls": user_classes.Runner},
        {"sample_collector": user_classes.Runner},
        {"observation_fn": lambda agent_obs, **_: agent_obs},
        {"exploration_config": {"type": user_classes.Runner}},
        {"exploration_config": {"type": "mine.SoftQ"}},
        {"exploration_config": {"type": "ParameterNoise", "sub_exploration": {"type": "ThompsonSampling"}}},
    ],
)
def test_old_stack_code_that_takes_part_in_acting_is_refused(changed, settings):
    with pytest.raises(UnsupportedError, match=next(iter(settings))):
        Policy.from_checkpoint(changed("old_appo", **settings), trust_code=True)


def test_the_old_stacks_connectors_outrank_its_config(case, changed):
    folder = changed("old_ppo", normalize_actions=False, observation_filter="NoFilter")
    assert acts_as_in_rllib(folder, case("old_ppo"))
    content = pickle.loads((folder / POLICY_STATE).read_bytes())
    content["connector_configs"]["agent"][1].reverse()
    (folder / POLICY_STATE).write_bytes(cloudpickle.dumps(content))
    with pytest.raises(UnsupportedError, match="in this order"):
        Policy.from_checkpoint(folder)


def test_soft_qs_temperature_shapes_the_distribution_and_not_the_q_values(live_case):
    recorded = live_case("old_soft_q")
    obs = np.float32(recorded.golden["obs"].to_pylist())
    action, _, theirs = recorded.runner.get_policy().compute_actions(obs, explore=True)
    policy = Policy.from_checkpoint(recorded.path)
    found = policy.predict(obs, ["dist_inputs", "logp", "q_values"], action=action)
    np.testing.assert_allclose(found["logp"], theirs["action_logp"], atol=1e-5)
    np.testing.assert_allclose(found["dist_inputs"], theirs["action_dist_inputs"], atol=1e-5)
    np.testing.assert_allclose(found["q_values"], found["dist_inputs"] * 0.25 * 2, atol=1e-5)


@pytest.mark.parametrize("trust_code", [False, True])
def test_what_only_an_offline_learner_did_to_observations_is_refused(case, changed, trust_code):
    with pytest.raises(UnsupportedError, match=r"learner_connector \(DoublesBatch\).*skip_connectors"):
        Policy.from_checkpoint(case("bc_learner_only").path, trust_code=trust_code)
    with pytest.raises(UnsupportedError, match=r"prelearner_class \(user_classes\.Runner\)"):
        Policy.from_checkpoint(changed("bc", prelearner_class=user_classes.Runner), trust_code=trust_code)
    with pytest.raises(UnsupportedError, match="learner_connector"):
        Policy.from_checkpoint(changed("bc", _learner_connector=user_classes.Scales), trust_code=trust_code)
    with pytest.raises(UnsupportedError, match=r"learner_connector \(Scales\)"):
        Policy.from_checkpoint(changed("bc_frames", _learner_connector=lambda *_: user_classes.Scales()))
    assert Policy.from_checkpoint(case("bc_learner_only").path, skip_connectors=True)


def test_a_learner_connector_is_harmless_online_or_beside_its_twin(case):
    assert acts_as_in_rllib(case("ppo_learner_only").path, case("ppo_learner_only"))
    pre = PolicyPreprocessor(case("bc_frames").path, outputs=["action", "dist_inputs"], **LOGGED)
    assert_matches(pre.transform_batch(case("bc_frames").golden))


def test_float16_actions_stay_unscaled_in_a_graph_that_a_worker_rebuilds(case):
    graph = Policy.from_checkpoint(case("float16").path).graph
    feed = graph.example(5, ["action"])
    np.testing.assert_equal(Graph(graph.policy).compute(feed, ["action"]), graph.compute(feed, ["action"]))


def test_a_module_that_explores_otherwise_offers_no_samples(case):
    assert "logp" in Policy.from_checkpoint(case("user_module").path, trust_code=True).available_outputs
    offered = Policy.from_checkpoint(case("user_exploring").path, trust_code=True).available_outputs
    assert not {"sampled_action", "probs", "logp"} & set(offered)


@pytest.mark.parametrize(
    ("name", "fingerprint"), [("ray240_bc", "3c16feb152475b10"), ("ray28_td3", "a1b1cda66d6cf10d")]
)
def test_fingerprints_that_feature_folders_hold_stay(name, fingerprint):
    assert Policy.from_checkpoint(DATA / name / "checkpoint").fingerprint.startswith(fingerprint)
