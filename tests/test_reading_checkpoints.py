"""Where checkpoints come from, and what is wrong with them."""

import os
import pickle
import shutil
import subprocess
import sys
import zlib
from base64 import b64encode
from pathlib import Path

import msgpack_numpy
import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import ray
import ray.train
import torch
import user_classes
from damage import count_refusals
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from ray import cloudpickle
from rllib_oracle import assert_matches

from rl_preproc import (
    CheckpointError,
    InputError,
    Policy,
    PolicyPreprocessor,
    RLPreprocError,
    UnsupportedError,
    UntrustedCodeError,
    evaluate,
)
from rl_preproc.checkpoints import inert, limits
from rl_preproc.policy.inspection import inspect_checkpoint

MODULE = "learner_group/learner/rl_module/default_policy"
PIPELINE = "env_runner/env_to_module_connector"
DATA = Path(__file__).parent / "data"


@pytest.fixture
def copy_of(case, tmp_path):
    return lambda name: Path(shutil.copytree(case(name).path, tmp_path / name))


def rewrite(file, change):
    content = pickle.loads(file.read_bytes())
    change(content)
    file.write_bytes(cloudpickle.dumps(content))


def module_arguments(content):
    return content["ctor_args_and_kwargs"][1]


def acts_as_in_rllib(source, case, **options):
    outputs = ["action", "dist_inputs", "value"]
    assert_matches(PolicyPreprocessor(source, outputs=outputs, **options).transform_batch(case.golden))
    return True


@pytest.mark.parametrize(
    "form",
    [
        str,
        Path.as_uri,
        os.path.relpath,
        lambda path: ray.train.Checkpoint(str(path)),
        lambda path: path / MODULE,
        lambda path: f"{path}/learner_group/learner/rl_module/",
    ],
)
def test_every_form_of_source_gets_the_connectors(case, form):
    assert acts_as_in_rllib(form(Path(case("filtered").path)), case("filtered"))


def test_an_old_stack_policy_folder_works_alone(case, tmp_path):
    shutil.copytree(f"{case('old_ppo').path}/policies/default_policy", tmp_path / "mine")
    assert acts_as_in_rllib(tmp_path / "mine", case("old_ppo"))


def test_a_module_without_its_algorithm_does_not_guess_its_connectors(case, tmp_path):
    box, filtered, cartpole = (
        shutil.copytree(f"{case(name).path}/{MODULE}", tmp_path / name) for name in ("box", "filtered", "cartpole")
    )
    with pytest.raises(CheckpointError, match=r"MeanStdFilter.*skip_connectors"):
        Policy.from_checkpoint(filtered, normalize_actions=True)
    with pytest.raises(CheckpointError, match="normalize_actions"):
        Policy.from_checkpoint(box, skip_connectors=True)
    assert acts_as_in_rllib(box, case("box"), skip_connectors=True, normalize_actions=True)
    with pytest.raises(InputError, match="trained with True"):
        Policy.from_checkpoint(case("box").path, normalize_actions=False)
    # No filter leaves CartPole's uneven bounds.
    alone, whole = (Policy.from_checkpoint(x).predict([[1] * 4], "value") for x in (cartpole, case("cartpole").path))
    assert alone == whole


def test_an_env_runners_module_offers_no_untrained_critic(live_case, tmp_path):
    live_case("cartpole").runner.module.save_to_path(tmp_path)
    assert "value" not in Policy.from_checkpoint(tmp_path).available_outputs


@pytest.mark.parametrize(("name", "order"), [("old_unsorted", "sorted"), ("old_ordered", "space")])
def test_the_old_stacks_order_of_unsorted_keys_is_not_guessed(case, tmp_path, name, order):
    with pytest.raises(CheckpointError, match=r"\['z', 'a'\].*dict_order"):
        Policy.from_checkpoint(case(name).path)
    Policy.from_checkpoint(case(name).path, dict_order=order).save(tmp_path)
    assert acts_as_in_rllib(tmp_path, case(name))


def test_default_filters_that_ray_has_changed_are_known_by_their_weights(case, copy_of):
    folder = copy_of("filters_of_ray_2_42")
    _change_module(lambda x: module_arguments(x)["model_config"].update(conv_filters=None))(folder)
    assert acts_as_in_rllib(folder, case("filters_of_ray_2_42"))


def test_a_users_module_inside_an_old_stack_policy_is_refused(tmp_path):
    folder = shutil.copytree(DATA / "ray28_ppo_rlmodule/checkpoint", tmp_path / "mine")
    _swap_bytes("policies/default_policy/policy_state.pkl", b"ray.rllib.algorithms.ppo.ppo_cat", b"m" * 32)(folder)
    with pytest.raises(UnsupportedError, match=r"PPOCatalog.* inside an old-stack policy"):
        Policy.from_checkpoint(folder)


def test_a_connector_in_an_odd_place_is_refused(case, copy_of):
    with pytest.raises(UnsupportedError, match="MeanStdFilter is not supported after AddObservations"):
        Policy.from_checkpoint(case("late_filter").path)
    folder = copy_of("user_action")
    rewrite(
        folder / "env_runner/module_to_env_connector/class_and_ctor_args.pkl",
        lambda x: module_arguments(x)["connectors"].sort(key=lambda one: one[0] is not user_classes.HalvesActions),
    )
    with pytest.raises(UnsupportedError, match="HalvesActions is not supported before GetActions"):
        Policy.from_checkpoint(folder, trust_code=True)


def test_the_fingerprint_covers_the_source_of_a_users_class(case, tmp_path, monkeypatch):
    (tmp_path / "scaling.py").write_text("def scale(x): return x")
    (tmp_path / "mine.py").write_text("import scaling, user_classes\nclass Linear(user_classes.Linear): pass")
    monkeypatch.syspath_prepend(tmp_path)

    def fingerprint(**classes):
        return Policy.from_checkpoint(case("user_module").path, trust_code=True, classes=classes).fingerprint

    before = fingerprint(Linear=__import__("mine").Linear)
    assert fingerprint() == fingerprint() != before == fingerprint(Linear=__import__("mine").Linear)
    (tmp_path / "scaling.py").write_text("def scale(x): return 2 * x")
    assert fingerprint(Linear=__import__("mine").Linear) != before


def test_one_agents_filter_serves_no_other_agent(case):
    scouts = case("team").golden.filter(pc.field("agent_id") != "carrier")
    pre = PolicyPreprocessor(Policy.from_checkpoint(case("team").path, agent_id="scout_0"), agent_column="agent_id")
    with pytest.raises(InputError, match=r"'scout_1'.*only for \['scout_0'\]"):
        pre.transform_batch(scouts)
    assert_matches(pre.transform_batch(scouts.filter(pc.field("agent_id") == "scout_0")))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"output": ["value"]}, "unknown argument 'output'"), ({"device": "cuda"}, "loaded with 'cpu'")],
)
def test_no_argument_is_ignored_beside_a_loaded_policy(case, options, message):
    policy = Policy.from_checkpoint(case("ppo").path)
    for use in (PolicyPreprocessor, evaluate):
        with pytest.raises(InputError, match=message):
            use(policy, **options)


@pytest.mark.parametrize("name", ["filtered", "old_ppo"])
def test_msgpack_files_read_like_pickles(case, copy_of, name):
    folder = copy_of(name)
    for file in [
        *folder.glob(f"{MODULE}/*state.pkl"),
        *folder.glob("*/*/*/state.pkl"),
        *folder.glob("policies/*/*.pkl"),
    ]:
        file.with_suffix(".msgpack").write_bytes(msgpack_numpy.packb(pickle.loads(file.read_bytes()), default=str))
        file.unlink()
    assert acts_as_in_rllib(folder, case(name))


def test_a_gpu_and_windows_leave_no_trace(case, copy_of):
    folder = copy_of("filtered")
    rewrite(folder / PIPELINE / "class_and_ctor_args.pkl",
            lambda x: module_arguments(x)["connectors"][-1][2].update(device=torch.device("cuda:3")))  # fmt: skip
    (folder / "rllib_checkpoint.json").write_text(r'{"state_file": "C:\\Users\\x\\algorithm_state.pkl"}')
    assert acts_as_in_rllib(folder, case("filtered"))


@given(
    hnp.arrays(hnp.floating_dtypes() | hnp.integer_dtypes(), hnp.array_shapes(min_dims=0)), st.integers(2, 5), st.data()
)
def test_arrays_come_out_of_a_pickle_as_they_went_in(array, protocol, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    found = inert.loads(pickle.dumps({"a": array, "again": [array]}, protocol))
    np.testing.assert_array_equal(found["a"], array)
    np.testing.assert_array_equal(found["again"][0], array)


class Bomb:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (str(self.marker),)


@pytest.mark.parametrize("name", ["filtered", "old_ppo", "user_connector"])
def test_no_pickle_runs_code_without_trust(copy_of, tmp_path, name):
    folder, marker = copy_of(name), tmp_path / "ran"
    files = list(folder.rglob("*.pkl"))
    for file in files:
        whole = file.read_bytes()
        content = pickle.loads(whole)
        for poisoned in (Bomb(marker), {**content, "x": np.array([Bomb(marker)])}):
            file.write_bytes(cloudpickle.dumps(poisoned))
            try:
                Policy.from_checkpoint(folder)
                inspect_checkpoint(folder)
            except RLPreprocError:
                pass
        file.write_bytes(whole)
    assert files and not marker.exists()
    pickle.loads(pickle.dumps(Bomb(marker)))
    assert marker.exists()


@pytest.mark.parametrize("name", ["nested", "lstm_previous", "old_lstm", "team"])
def test_damaged_files_give_only_the_packages_errors(copy_of, name):
    folder, agent = copy_of(name), "carrier" if name == "team" else None
    files = sorted(
        f for f in folder.rglob("*.pkl") if any(x in f.as_posix() for x in ("rl_module/", "_connector", "policies"))
    )
    assert count_refusals(files, lambda: Policy.from_checkpoint(folder, agent_id=agent), 120) > 20


def _change_weights(change):
    return lambda folder: rewrite(folder / MODULE / "module_state.pkl", change)


def _change_module(change):
    return lambda folder: rewrite(folder / MODULE / "class_and_ctor_args.pkl", change)


def _swap_bytes(file, old, new):
    return lambda folder: (folder / file).write_bytes((folder / file).read_bytes().replace(old, new))


FAULTS = {
    "does not exist": shutil.rmtree,
    "module_state.pkl is missing": lambda folder: (folder / MODULE / "module_state.pkl").unlink(),
    "MeanStdFilter/state.pkl is missing": lambda folder: shutil.rmtree(folder / PIPELINE / "MeanStdFilter"),
    "steps are unknown": lambda folder: shutil.rmtree(folder / "env_runner"),
    "module_state.pkl: it is cut short": lambda folder: os.truncate(folder / MODULE / "module_state.pkl", 900),
    "Git LFS": lambda folder: (folder / MODULE / "module_state.pkl").write_text("version https://git-lfs.example"),
    "lacks the weight pi.net.mlp.0.bias": _change_weights(lambda x: x.pop("pi.net.mlp.0.bias")),
    "has the weight extra": _change_weights(lambda x: x.update(extra=np.ones(1))),
    "NaN": _change_weights(lambda x: x["vf.net.mlp.0.bias"].fill(np.nan)),
    "with shape": _change_module(lambda x: module_arguments(x)["model_config"].update(fcnet_hiddens=[16, 17])),
    "TensorFlow": _swap_bytes(f"{MODULE}/class_and_ctor_args.pkl", b"ppo.torch.default", b"ppo.tf.xx_default"),
    "DefaultXYZTorchRLModule is not supported": _swap_bytes(
        f"{MODULE}/class_and_ctor_args.pkl", b"PPOTorch", b"XYZTorch"
    ),
    "connector MeanXYZFilter is not supported": _swap_bytes(f"{PIPELINE}/class_and_ctor_args.pkl", b"nStdF", b"nXYZF"),
    "no samples": lambda folder: rewrite(
        folder / PIPELINE / "MeanStdFilter/state.pkl", lambda x: x[None]["running_stats"][0].update(num_pushes=0)
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_is_refused_by_name(copy_of, cause):
    folder = copy_of("filtered")
    FAULTS[cause](folder)
    with pytest.raises(CheckpointError, match=cause):
        Policy.from_checkpoint(folder)


def _zeros(size):
    packer = zlib.compressobj(1)
    return b64encode(b"".join(packer.compress(bytes(2**20)) for _ in range(size // 2**20)) + packer.flush()).decode()


def test_files_past_the_limits_are_refused_quickly_under_a_memory_cap(case, tmp_path):
    pytest.importorskip("resource")
    nested, doubled = [], []
    for _ in range(60):
        nested, doubled = [nested], [doubled, doubled] if _ < 30 else doubled

    def model(**settings):
        return _change_module(lambda x: module_arguments(x)["model_config"].update(settings))

    faults = [
        model(fcnet_hiddens=[10**5, 10**3]),
        model(fcnet_hiddens=nested),
        model(fcnet_hiddens=doubled),
        lambda folder: os.truncate(folder / MODULE / "module_state.pkl", limits.FILE_BYTES + 1),
        lambda folder: (folder / MODULE / "module_state.pkl").write_bytes(b"]" * (limits.PICKLE_INSTRUCTIONS + 9)),
        lambda folder: rewrite(
            folder / PIPELINE / "MeanStdFilter/state.pkl",
            lambda x: x[None]["running_stats"][0].update(mean_array=_zeros(2 * limits.DECOMPRESSED_BYTES)),
        ),
    ]
    for index, fault in enumerate(faults):
        fault(Path(shutil.copytree(case("filtered").path, tmp_path / str(index))))
    program = f"""
import resource, sys
from rl_preproc import InputError, evaluate, CheckpointError, Policy
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)
for index in range({len(faults)}):
    try:
        Policy.from_checkpoint(f"{{sys.argv[1]}}/{{index}}")
    except CheckpointError as error:
        print("over the limit" in str(error))
"""
    one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}  # Each thread's buffers count against the cap.
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, env=one_thread)
    assert done.stdout.split() == ["True"] * len(faults), done.stderr


@pytest.mark.parametrize(("name", "label"), [("user_module", "Linear"), ("user_connector", "Squares")])
def test_user_code_needs_trust_and_a_moved_class_can_be_replaced(case, copy_of, name, label):
    folder = copy_of(name)
    with pytest.raises(UntrustedCodeError, match=f"user_classes.{label}.*trust_code=True"):
        Policy.from_checkpoint(folder)
    assert inspect_checkpoint(folder)["needs_trust"]
    for file in folder.rglob("*.pkl"):
        file.write_bytes(file.read_bytes().replace(b"user_classes", b"gone_classes"))
    with pytest.raises(CheckpointError, match=f"gone_classes.{label}.*classes="):
        Policy.from_checkpoint(folder, trust_code=True)
    assert acts_as_in_rllib(folder, case(name), trust_code=True, classes={label: getattr(user_classes, label)})


def test_a_class_pickled_by_value_runs_unless_another_python_compiled_it(case, copy_of):
    class Local(user_classes.Linear):
        def _forward(self, batch, **kwargs):
            return {"action_dist_inputs": self.pi(batch["obs"])}

    folder = copy_of("user_module")
    _change_module(lambda x: x.update({"class": Local}))(folder)
    with pytest.raises(UntrustedCodeError, match="Local"):
        Policy.from_checkpoint(folder)
    assert acts_as_in_rllib(folder, case("user_module"), trust_code=True)
    native = Local._forward.__code__.co_code
    _swap_bytes(f"{MODULE}/class_and_ctor_args.pkl", native, bytes(2) + native[2:])(folder)
    with pytest.raises(CheckpointError, match="another Python"):
        Policy.from_checkpoint(folder, trust_code=True)
    assert acts_as_in_rllib(folder, case("user_module"), trust_code=True, classes={"Local": user_classes.Linear})


@pytest.mark.parametrize(("name", "cause"), [("user_counting", "two answers"), ("user_unsaved", "argument 'scale'")])
def test_a_connector_that_cannot_be_reproduced_is_refused(case, name, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Policy.from_checkpoint(case(name).path, trust_code=True)


def test_old_stack_agents_are_not_guessed(copy_of):
    folder = copy_of("old_appo")
    shutil.copytree(folder / "policies/default_policy", folder / "policies/other")
    mapping = {"policy_mapping_fn": lambda agent, *_: "other" if agent == 0 else "default_policy"}
    rewrite(folder / "algorithm_state.pkl", lambda x: x["worker"].update(mapping))
    assert Policy.from_checkpoint(folder, agent_id=0, trust_code=True).description.module_id == "other"
    with pytest.raises(CheckpointError, match="any of"):
        Policy.from_checkpoint(folder, agent_id="0", trust_code=True)
    with pytest.raises(CheckpointError, match="agent id: Policy"):
        PolicyPreprocessor(folder, agent_column="agent")


def test_an_ambiguous_agent_or_module_lists_the_options(case):
    path = case("team").path
    with pytest.raises(CheckpointError, match=r"\['carrier', 'scout'\]"):
        Policy.from_checkpoint(path)
    with pytest.raises(CheckpointError, match=r"agent_id, one of \['scout_0', 'scout_1'\]"):
        Policy.from_checkpoint(path, module_id="scout")
    with pytest.raises(CheckpointError, match="no agent 'x'"):
        Policy.from_checkpoint(path, agent_id="x")
    with pytest.raises(CheckpointError, match="belongs to this module"):
        Policy.from_checkpoint(path, module_id="scout", agent_id="carrier")
    assert Policy.from_checkpoint(path, module_id="carrier").description.agent_id == "carrier"
    assert Policy.from_checkpoint(case("team_lstm").path, module_id="scout").has_memory


def test_modules_with_equal_spaces_are_told_apart_only_by_the_trusted_mapping(copy_of):
    modules = copy_of("team") / "learner_group/learner/rl_module"
    shutil.copytree(modules / "scout", modules / "scout_1")
    with pytest.raises(CheckpointError, match=r"any of \['scout', 'scout_1'\]"):
        Policy.from_checkpoint(modules, agent_id="scout_1")
    assert Policy.from_checkpoint(modules, agent_id="scout_1", trust_code=True).description.module_id == "scout"


def test_the_first_saved_format_still_opens():
    pre = PolicyPreprocessor.load(DATA / "saved_v1")
    assert_matches(pre.transform_batch(pq.read_table(DATA / "ray240_ppo_meanstd/golden.parquet")))


def test_a_saved_policy_has_no_pickle_and_notices_damage(case, tmp_path):
    for name in ("ppo", "filtered"):
        Policy.from_checkpoint(case(name).path).save(tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]
    assert acts_as_in_rllib(tmp_path, case("filtered"))
    os.truncate(next(tmp_path.glob("*.safetensors")), 100)
    with pytest.raises(CheckpointError, match="damaged"):
        Policy.from_checkpoint(tmp_path)
    (tmp_path / "policy.json").write_text('{"format_version": 3}')
    with pytest.raises(UnsupportedError, match="Upgrade"):
        Policy.from_checkpoint(tmp_path)
