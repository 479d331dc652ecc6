"""`inspect` prints what it could learn, whether or not the policy is refused."""

import json
import pickle
import shutil

import pytest
from commands import command
from ray import cloudpickle


@pytest.fixture
def refused(case, tmp_path):
    folder = shutil.copytree(case("old_ppo").path, tmp_path / "refused")
    file = folder / "policies/default_policy/policy_state.pkl"
    state = pickle.loads(file.read_bytes())
    state["policy_spec"]["config"] |= {"observation_fn": print, "gamma": 0.75}
    file.write_bytes(cloudpickle.dumps(state))
    return folder


def test_the_facts_come_before_the_refusal(refused):
    done = command("inspect", refused, code=1)
    assert "gamma              0.75" in done.stdout and "action space       Box(2,)" in done.stdout
    assert "observation_fn is not supported" in done.stderr
    found = json.loads(command("inspect", refused, "--json", code=1).stdout)
    assert (found["gamma"], found["action_space"], found["modules"]) == (0.75, "Box(2,)", [])
    assert "observation_fn" in found["refused"]


def test_a_working_checkpoint_shows_its_gamma(case):
    found = json.loads(command("inspect", case("ppo").path, "--json").stdout)
    assert (found["gamma"], found["framework"], found["refused"]) == (0.99, "torch", None)


def test_a_loading_option_settles_a_modules_refusal(case):
    def module(name, *options):
        (only,) = json.loads(command("inspect", case(name).path, "--json", *options).stdout)["modules"]
        return only

    assert "trust_code" in module("user_module")["refused"]
    assert "value" in module("user_module", "--trust-code")["outputs"]
    assert module("team", "--module-id", "scout")["fitting_agents"] == ["scout_0", "scout_1"]
    assert "there is no module 'x'" in command("inspect", case("team").path, "--module-id", "x", code=1).stderr
