"""Nothing of the caller's state reaches a policy's answer, and nothing of the caller's leaves the machine."""

import contextlib
import dataclasses
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
import torch
from commands import run

from rl_preproc import InputError, Policy, PolicyPreprocessor, evaluate
from rl_preproc.runtime.onnx_runner import OnnxRunner

OBS = np.random.default_rng(0).normal(size=(50, 4)).astype("f")


@contextlib.contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(before)


STATES = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference mode": torch.inference_mode,
    "device": lambda: torch.device("meta"),
    "float64": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "bfloat16": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16),
    "matmul": lambda: setting(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
}


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("name", ["filtered", "user_branching"])
def test_the_callers_torch_state_changes_no_answer(case, name, state):
    def answer():
        policy = Policy.from_checkpoint(path, trust_code=True)
        return policy.predict(OBS, "dist_inputs")["dist_inputs"], type(policy.program("dist_inputs").runner)

    path = case(name).path
    with STATES[state]():
        found = answer()
    np.testing.assert_equal(found, answer())


def test_first_calls_from_several_threads_all_compile(case):
    policy = Policy.from_checkpoint(case("ppo").path)
    outputs = ["action", "value", "probs", "entropy"] * 2
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: policy.predict(OBS, name), outputs))
    assert all(isinstance(policy.program(name).runner, OnnxRunner) for name in outputs)


def test_any_tensor_is_read_and_a_masked_value_is_missing(case):
    policy = Policy.from_checkpoint(case("ppo").path)
    pre, expected = PolicyPreprocessor(policy, outputs="value"), policy.predict(OBS, "value")["value"]
    tensor = torch.tensor(OBS, requires_grad=True)
    for obs in (tensor, list(tensor), np.ma.array(OBS)):
        np.testing.assert_array_equal(policy.predict(obs, "value")["value"], expected)
        np.testing.assert_array_equal(pre.transform_batch({"obs": obs})["policy_value"], expected)
    np.testing.assert_allclose(policy.predict(tensor.bfloat16(), "value")["value"], expected, atol=0.1)
    masked = np.ma.masked_equal(OBS, OBS[7, 1])
    for obs in (masked, list(masked)):
        with pytest.raises(InputError, match="row 7"):
            policy.predict(obs)
        with pytest.raises(InputError, match="in 1 of"):
            pre.transform_batch({"obs": obs})


def test_training_the_module_leaves_the_policy_one_answer(case, tmp_path):
    policy = Policy.from_checkpoint(case("ppo").path)
    before = policy.predict(OBS, "value")["value"]
    for weight in policy.module.parameters():
        weight.data.add_(1)
    with pytest.warns(UserWarning, match="is a copy"):
        policy.save(tmp_path)
    for one in (policy, Policy.from_checkpoint(tmp_path)):
        np.testing.assert_array_equal(one.predict(OBS, ["action", "value"])["value"], before)


@pytest.mark.parametrize("chosen", [None, "0"])
def test_telemetry_is_off_before_onnxruntime_loads_unless_the_user_chose(chosen):
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    environment |= {"ORT_DISABLE_TELEMETRY": chosen} if chosen else {}
    # This is what a worker imports to unpack a policy.
    program = "import os, sys, rl_preproc.runtime.onnx_runner; "
    program += "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert run(sys.executable, "-c", program, env=environment).stdout == f"{chosen or 1} False\n"


def _refusing(**config):
    raise ConnectionError(f"cannot log in with {config}")


@pytest.mark.parametrize("env", ["CartPole-v1", "Refusing-v0"])
def test_an_env_config_stays_out_of_errors(case, env, monkeypatch):
    monkeypatch.setitem(gym.registry, "Refusing-v0", gym.envs.registration.EnvSpec("Refusing-v0", _refusing))
    description = Policy.from_checkpoint(case("cartpole").path).description
    policy = Policy(dataclasses.replace(description, env_id=env, env_config={"token": "hunter2"}))
    with pytest.raises(InputError, match=r"sets \['token'\]") as caught:
        evaluate(policy, episodes=1, workers=0)
    assert caught.value.__context__ is None and "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_train_v1_is_refused_by_name():
    program = "import rl_preproc; rl_preproc.PolicyTorchTrainer(print, preprocessor=None)"
    done = run(sys.executable, "-c", program, env={**os.environ, "RAY_TRAIN_V2_ENABLED": "0"}, code=1)
    assert "InputError: Ray Train V1 is not supported" in done.stderr
