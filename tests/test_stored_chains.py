"""A fitted Chain is stored and loaded with the calls of a lone preprocessor."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import ray
from commands import ROOT
from ray.data import Preprocessor
from ray.data.preprocessors import Chain, Concatenator, StandardScaler
from spies import collect, random_table

from rl_preproc import CheckpointError, InputError, Policy, PolicyPreprocessor, UnsupportedError, UntrustedCodeError
from rl_preproc.data.chains import storable

ROW = {"id": ["a"], "obs": [[0.0, 0.1, 0.0, -0.1]]}


@pytest.fixture(scope="module")
def policy(case):
    return Policy.from_checkpoint(case("ppo").path)


def index(folder):
    return json.loads((folder / "preprocessor.json").read_text())


class LeavesAMark(Preprocessor):
    _is_fittable = False

    def __init__(self, mark):
        self.mark = mark

    def __setstate__(self, state):
        state["mark"].touch()


@pytest.mark.parametrize("deferred", [False, True])
def test_a_fitted_chain_comes_back_with_its_statistics(policy, ray2, tmp_path, monkeypatch, deferred):
    context = ray.data.DataContext.get_current()
    monkeypatch.setattr(context, "enable_aggregation_based_preprocessors", deferred, raising=False)
    pre, table = PolicyPreprocessor(policy, outputs="probs", split_vectors=True), random_table(50)
    names = pre.get_output_columns()
    chain = Chain(pre, Chain(StandardScaler(names))).fit(ray.data.from_arrow(table))
    storable(chain).save(tmp_path / "first")
    PolicyPreprocessor.load(tmp_path / "first", trust_code=True).save(tmp_path / "second")
    loaded = PolicyPreprocessor.load(ray.train.Checkpoint(tmp_path / "second"), trust_code=True)

    assert isinstance(loaded, Chain) and isinstance(loaded.preprocessors[1], Chain)
    plain, scaled = (np.stack([step.transform_batch(table)[name] for name in names]) for step in (pre, loaded))
    np.testing.assert_allclose(scaled, (plain - plain.mean(1)[:, None]) / plain.std(1)[:, None], atol=1e-3)
    (file,) = tmp_path.glob("second/*.pkl")
    assert file.stat().st_size < 2000 and index(tmp_path / "second")["format_version"] == 2


@pytest.mark.parametrize("policy_first", [False, True])
def test_a_loaded_chain_reads_files_and_serves_a_row(policy, ray2, tmp_path, policy_first):
    outputs = Concatenator(["policy_probs", "policy_value"], "x", flatten=True)
    if policy_first:
        chain = Chain(PolicyPreprocessor(policy, list("abcd"), ["probs", "value"]), outputs)
    else:
        chain = Chain(Concatenator(list("abcd"), "obs"), PolicyPreprocessor(policy, "obs", ["probs", "value"]), outputs)
    storable(chain).save(tmp_path / "chain")
    loaded = PolicyPreprocessor.load(tmp_path / "chain", trust_code=True)
    (tmp_path / "logs.txt").write_text("id|a|b|c|d\nfirst|0.5|0|0|1\n")
    (read,) = collect(loaded.read(tmp_path / "logs.txt", format="csv", delimiter="|", concurrency=1)).to_pylist()
    served = loaded.transform_batch({"id": ["first"], "a": [0.5], "b": [0], "c": [0], "d": [1]})
    assert read["id"] == served["id"][0] == "first" and served["x"].shape == (1, 4)
    np.testing.assert_allclose(served["x"][0], read["x"], atol=1e-6)


def test_a_first_step_of_ones_own_need_not_name_its_columns(policy, ray2, tmp_path):
    class Renames(Preprocessor):
        _is_fittable = False

        def _transform_numpy(self, batch):
            return {"obs": np.stack([batch[name] for name in "abcd"], 1)}

    (tmp_path / "logs.csv").write_text("a,b,c,d\n0.5,0,0,1\n")
    chain = storable(Chain(Renames(), PolicyPreprocessor(policy)))
    assert collect(chain.read(tmp_path / "logs.csv")).column_names == ["obs", "policy_action"]


def test_no_pickle_is_opened_without_trust(policy, tmp_path):
    mark = tmp_path / "mark"
    storable(Chain(LeavesAMark(mark), Chain(PolicyPreprocessor(policy), Concatenator(["a"])))).save(tmp_path)
    with pytest.raises(UntrustedCodeError, match=r"LeavesAMark, Concatenator.*trust_code=True"):
        PolicyPreprocessor.load(tmp_path)
    assert not mark.exists()
    PolicyPreprocessor.load(tmp_path, "cpu", trust_code=True)
    assert mark.exists()
    for file in tmp_path.glob("*.pkl"):
        file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match="is damaged"):
        PolicyPreprocessor.load(tmp_path, trust_code=True)


def test_policies_alone_need_no_trust(policy, case, tmp_path):
    team = PolicyPreprocessor(case("team").path, agent_column="agent_id")
    chain = Chain(PolicyPreprocessor(policy, outputs="probs"), PolicyPreprocessor(policy, outputs="value", prefix="b_"))
    for name, one, batch in (("pair", chain, ROW), ("team", Chain(team), case("team").golden.to_pydict())):
        storable(one).save(tmp_path / name)
        found, expected = PolicyPreprocessor.load(tmp_path / name).transform_batch(batch), one.transform_batch(batch)
        for column in one.get_output_columns():
            np.testing.assert_equal(list(found[column]), list(expected[column]))
    assert not list(tmp_path.rglob("*.pkl"))


def test_saving_again_leaves_only_the_new_steps_and_the_users_files(policy, case, tmp_path):
    shutil.copytree(ROOT / "tests/data/saved_v1", folder := tmp_path / "used")
    pre = PolicyPreprocessor(policy)
    longer = Chain(PolicyPreprocessor(case("box").path), Concatenator(["a"]), Concatenator(["b"]))
    for number, one in enumerate(map(storable, [longer, Chain(pre, Concatenator(["c"])), pre])):
        for target in (folder, folder, fresh := tmp_path / str(number)):
            one.save(target)
        assert {x.name for x in folder.iterdir()} == {x.name for x in fresh.iterdir()} | {"model.pt"}
        assert repr(PolicyPreprocessor.load(folder, trust_code=True)) == repr(one)


def test_an_index_cannot_name_files_outside_its_folder(policy, tmp_path):
    chain = storable(Chain(PolicyPreprocessor(policy)))
    chain.save(folder := tmp_path / "chain")
    policy.save(tmp_path / "other")
    content = index(folder)
    content["steps"][0]["folders"] = ["../other"]
    (folder / "preprocessor.json").write_text(json.dumps(content))
    with pytest.raises(CheckpointError, match="damaged"):
        PolicyPreprocessor.load(folder)
    chain.save(folder)
    assert (tmp_path / "other/policy.json").exists()


def test_what_cannot_be_stored_is_refused_before_anything_is_written(policy, tmp_path):
    class Mine(Chain):
        pass

    pre = PolicyPreprocessor(policy)
    with pytest.raises(InputError, match="StandardScaler is not fitted"):
        storable(Chain(pre, StandardScaler(["policy_action"]))).save(tmp_path)
    with pytest.raises(UnsupportedError, match="Mine is a class of your own"):
        storable(Mine(pre)).save(tmp_path)
    with Path(__file__).open("rb") as file, pytest.raises(UnsupportedError, match="LeavesAMark cannot be pickled"):
        storable(Chain(pre, LeavesAMark(line for line in file))).save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_only_a_new_option_makes_a_lone_preprocessor_format_2(policy, tmp_path):
    PolicyPreprocessor.load(first := ROOT / "tests/data/saved_v1").save(tmp_path)
    assert (tmp_path / "preprocessor.json").read_text() == (first / "preprocessor.json").read_text()
    PolicyPreprocessor(policy, outputs="probs", split_vectors=True).save(tmp_path)
    assert index(tmp_path)["format_version"] == 2
    assert "policy_probs_2" in PolicyPreprocessor.load(tmp_path).transform_batch(ROW)
    content = index(tmp_path)
    content["settings"]["from_the_future"] = 1
    (tmp_path / "preprocessor.json").write_text(json.dumps(content))
    with pytest.raises(UnsupportedError, match="Upgrade"):
        PolicyPreprocessor.load(tmp_path)
