"""`transform_batch` on columns as people store them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ray.data.extensions import ArrowTensorArray, TensorArray
from recipes import BUILT_IN
from rllib_oracle import LOGGED, assert_matches, numbers

from rl_preproc import InputError, Policy, PolicyPreprocessor
from rl_preproc.tables.arrays import to_numpy

OBS = np.random.default_rng(0).integers(-3, 4, (6, 4)).astype(np.float32) / 2
FORMS = {
    "list": lambda x: pa.table({"obs": x.tolist()}),
    "large list, sliced": lambda x: pa.table({"obs": pa.array([[9.0], *x.tolist()], pa.large_list(pa.float32()))[1:]}),
    "chunks": lambda x: pa.concat_tables([pa.table({"obs": part.tolist()}) for part in (x[:2], x[2:])]),
    "fixed list": lambda x: pa.table({"obs": pa.array([[0] * 4, *x.tolist()], pa.list_(pa.float32(), 4))[1:]}),
    "Arrow tensor": lambda x: pa.table({"obs": pa.FixedShapeTensorArray.from_numpy_ndarray(x)}),
    "Ray tensor": lambda x: pa.table({"obs": ArrowTensorArray.from_numpy(x)}),
    "text": lambda x: pa.table({"obs": [str(row) for row in x.tolist()]}),
    "NumPy's text": lambda x: pa.table({"obs": [*map(str, x[:2]), *map(repr, x[2:4]), *(str(list(r)) for r in x[4:])]}),
    "record batch": lambda x: pa.record_batch({"obs": x.tolist()}),
    "dict": lambda x: {"obs": x.astype(np.float64)},
    "dict of lists": lambda x: {"obs": x.tolist()},
    "frame of arrays": lambda x: pd.DataFrame({"obs": list(x)}, index=list("fedcba")),
    "frame of tensors": lambda x: pd.DataFrame({"obs": TensorArray(x)}),
    "frame on Arrow": lambda x: pa.table({"obs": x.tolist()}).to_pandas(types_mapper=pd.ArrowDtype),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result_in_the_same_kind_of_batch(case, form):
    policy, batch = Policy.from_checkpoint(case("box").path), FORMS[form](OBS)
    result = PolicyPreprocessor(policy).transform_batch(batch)
    assert type(result) is type(batch)
    np.testing.assert_array_equal(numbers(result["policy_action"]), policy.predict(OBS)["action"])


def test_scalar_columns_are_read_in_the_order_given(case):
    policy = Policy.from_checkpoint(case("ppo").path)
    frame = pd.DataFrame(
        {"d": OBS[:, 3], "a": (2 * OBS[:, 0]).astype(int), "c": OBS[:, 2], "b": OBS[:, 1], "x": object()}
    )
    result = PolicyPreprocessor(policy, list("abcd"), "value").transform_batch(frame)
    np.testing.assert_array_equal(result["policy_value"], policy.predict(OBS * [2, 1, 1, 1], "value")["value"])
    assert "policy_value" not in frame
    frame.loc[2, "c"] = np.inf
    with pytest.raises(InputError, match="column 'c'"):
        PolicyPreprocessor(policy, list("abcd")).transform_batch(frame)


def test_an_image_may_be_flat_or_nested(case):
    policy = Policy.from_checkpoint(case("cnn").path)
    images = np.random.default_rng(0).random((3, 10, 10, 1))
    pre = PolicyPreprocessor(policy, outputs=["value", "processed_obs"])
    for column in (images.reshape(3, -1).tolist(), images.tolist(), list(images), images[..., 0]):
        result = pre.transform_batch({"obs": column})
        np.testing.assert_array_equal(result["policy_processed_obs"], images.astype("f"))


def test_nested_values_work_in_frames_and_dicts(case):
    golden, pre = case("nested").golden, PolicyPreprocessor(case("nested").path)
    expected = numbers(golden["action"])
    assert str(pre.transform_batch(golden)["policy_action"].type.field("pick").type).startswith("struct<0: int64, 1:")
    np.testing.assert_allclose(numbers(pre.transform_batch(golden.to_pandas())["policy_action"]), expected, atol=1e-4)
    space = pre.policy.observation_space
    result = pre.transform_batch({"obs": [space.sample() for _ in range(3)]})
    assert result["policy_action"]["move"].shape == (3, 2)


def test_large_values_with_a_small_spread_keep_their_digits(case):
    policy = Policy.from_checkpoint(case("filtered").path)
    stats = policy.description.observation_steps[0].settings
    expected = policy.predict(OBS, "processed_obs")["processed_obs"]
    stats["mean"] = [stats["mean"][0] + 1e9]
    found = PolicyPreprocessor(Policy(policy.description), outputs="processed_obs").transform_batch(
        {"obs": OBS + np.float64(1e9)}
    )
    np.testing.assert_allclose(found["policy_processed_obs"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "bad", [None, [0, None, 0, 0], [0, np.nan, 0, 0], [0, 0, -np.inf, 0], [0, 0, 0], [], [1e99] * 4]
)
def test_a_bad_row_is_an_error_or_null_and_never_an_action(case, bad):
    table = pa.table({"seen": pa.array([OBS[0].tolist(), bad, OBS[2].tolist()], pa.list_(pa.float64()))})
    policy = Policy.from_checkpoint(case("box").path)
    with pytest.raises(InputError, match="column 'seen'"):
        PolicyPreprocessor(policy, "seen").transform_batch(table)
    found = PolicyPreprocessor(policy, "seen", on_bad_rows="null").transform_batch(table)["policy_action"].to_pylist()
    assert np.isnan(found[1]).tolist() == [True, True]
    np.testing.assert_allclose(found[::2], policy.predict(OBS[[0, 2]])["action"], atol=1e-6)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"obs_": OBS}, "no column 'obs'.*Did you mean 'obs_'"),
        ({"obs": OBS[:, :3]}, r"column 'obs' has 3 values a row, but this policy takes Box\(4,\)"),
        ({"obs": OBS[:, :3].tolist()}, "3 values a row"),
        ({"obs": OBS, "policy_action": OBS}, "already has a column 'policy_action'"),
        ({"obs": ["[1 2 ... 3]"]}, "unfit value"),
        ({"obs": [b"x"]}, "has the type binary"),
    ],
)
def test_a_wrong_table_is_named(case, table, message):
    with pytest.raises(InputError, match=message):
        PolicyPreprocessor(case("ppo").path).transform_batch(table)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([0, 1, 1], "step 1 repeated"),
        ([1, 2, 3], "lacks its start"),
        ([0, 1, 3], "step 2 is missing"),
        ([0, 1, None], "whole"),
    ],
)
def test_a_broken_episode_is_named(case, steps, message):
    pre = PolicyPreprocessor(case("lstm").path, episode_column="e", step_column="t")
    with pytest.raises(InputError, match=message):
        pre.transform_batch({"obs": OBS[:5], "e": list("aabbb"), "t": [0, 1, *steps]})


def test_a_policy_with_memory_says_which_columns_it_needs(case):
    with pytest.raises(InputError, match="episode_column"):
        PolicyPreprocessor(case("frames").path)
    with pytest.raises(InputError, match="previous action; pass action_column"):
        PolicyPreprocessor(case("history").path, episode_column="e", step_column="t")


def test_a_bad_row_spoils_the_rest_of_its_episode_and_no_more(case):
    pre = PolicyPreprocessor(case("lstm_previous").path, on_bad_rows="null", **LOGGED)
    obs = np.ones((9, 4))
    obs[1] = np.nan
    rewards = [0, 0, 0, 0, None, 0, 0, 0, None]
    table = pa.table({"obs": obs.tolist(), "episode_id": np.arange(9) // 3, "t": np.arange(9) % 3, "reward": rewards})
    found = pre.transform_batch(table.append_column("action", [[0] * 9]))["policy_action"].is_null().to_pylist()
    assert np.flatnonzero(found).tolist() == [1, 2, 5]


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_an_episode_does_not_depend_on_the_others_or_on_order(case, data):
    golden = case("old_lstm").golden
    kept = data.draw(st.sets(st.sampled_from(golden["episode_id"].to_pylist()), min_size=1))
    rows = [i for i, episode in enumerate(golden["episode_id"].to_pylist()) if episode in kept]
    pre = PolicyPreprocessor(case("old_lstm").path, outputs=["action", "dist_inputs", "value"], **LOGGED)
    assert_matches(pre.transform_batch(golden.take(data.draw(st.permutations(rows)))))


def test_raw_actions_score_like_their_env_form(case):
    policy, raw = Policy.from_checkpoint(case("box").path), OBS[:, :2] / 2
    low, high = policy.action_space.low, policy.action_space.high
    found = PolicyPreprocessor(policy, outputs="logp", action_column="a", raw_actions=True).transform_batch(
        {"obs": OBS, "a": raw}
    )
    expected = policy.predict(OBS, "logp", action=low + (raw + 1) / 2 * (high - low))["logp"]
    np.testing.assert_allclose(found["policy_logp"], expected, rtol=1e-5)


def test_agents_are_routed_by_a_dict_and_stored_with_it(case, tmp_path):
    golden, path = case("team").golden, case("team").path
    policies = {agent: Policy.from_checkpoint(path, agent_id=agent) for agent in ("carrier", "scout_0", "scout_1")}
    PolicyPreprocessor(policies, agent_column="agent_id").save(tmp_path)
    pre = PolicyPreprocessor.load(tmp_path)
    assert_matches(result := pre.transform_batch(golden))
    assert pre.transform_batch(golden[:0]).schema == result.schema
    del policies["scout_1"]
    with pytest.raises(InputError, match="agent 'scout_1'"):
        PolicyPreprocessor(policies, agent_column="agent_id").transform_batch(golden)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [(name, None) for name in ("lstm", "lstm_cnn", "appo", "bc_lstm", "dqn_lstm") if name in BUILT_IN]
    + [("lstm_own_critic", outputs) for outputs in (None, ["value"], ["probs"])],
)
def test_long_episodes_run_along_time_as_they_do_step_by_step(case, name, outputs):
    policy, rng = Policy.from_checkpoint(case(name).path), np.random.default_rng(0)
    outputs = outputs or [output for output in policy.available_outputs if output not in ("action", "logp", "q_logged")]
    pre = PolicyPreprocessor(policy, outputs=outputs, episode_column="episode", step_column="t")
    program = pre.broadcast.value.programs[None]
    lengths = [program.tile + 50, 40, *rng.integers(1, 9, 60)]
    table = {"episode": np.repeat(np.arange(62), lengths), "t": np.concatenate(list(map(np.arange, lengths)))}
    table["obs"] = rng.random((sum(lengths), *policy.observation_space.shape))
    found = pre.transform_batch(table)
    assert program.episode_runner
    object.__setattr__(program, "episode_runner", None)
    for column, expected in pre.transform_batch(table).items():
        np.testing.assert_allclose(found[column], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["box", "nested"])
def test_a_bad_rows_vectors_keep_their_size_through_parquet(case, name, tmp_path):
    table = case(name).golden.select(["obs"]).take(pa.array([0, None, 1]))
    found = PolicyPreprocessor(case(name).path, on_bad_rows="null").transform_batch(table)
    pq.write_table(found, tmp_path / "a.parquet")
    first, bad, last = numbers(pq.read_table(tmp_path / "a.parquet")["policy_action"])
    assert np.isnan(bad).all() and bad.shape == first.shape
    np.testing.assert_allclose([first, last], numbers(case(name).golden["action"][:2]), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "alone"),
    [
        ("ppo", pa.table({"obs": [[0.0] * 3]})),
        ("ppo", pa.table({"obs": ["[1, 2]"]})),
        ("ppo", pa.table({"obs": [[[0.0] * 2] * 2]})),
        ("ppo", pa.table({"obs": ArrowTensorArray.from_numpy(np.ones((1, 5)))})),
        ("ppo", pa.table({"obs": ArrowTensorArray.from_numpy([np.ones((2, 2)), np.ones((1, 3))])})),
        ("ppo", pa.table({"obs": pa.array([None], pa.float64())})),
        ("ppo", pd.DataFrame({"obs": [np.ones(5)]})),
        ("cnn", pd.DataFrame({"obs": [np.ones((20, 5))]})),
        ("cnn", {"obs": [np.ones((9, 10, 1))]}),
        ("discrete_obs", pa.table({"obs": [[1, 2]]})),
    ],
)
def test_a_wrongly_sized_row_is_null_alone_too(case, name, alone):
    found = PolicyPreprocessor(case(name).path, outputs="value", on_bad_rows="null").transform_batch(alone)
    assert np.isnan(np.asarray(found["policy_value"], float)).all()


def test_a_type_of_the_wrong_width_is_never_taken_for_bad_rows(case):
    with pytest.raises(InputError, match="3 values a row"):
        PolicyPreprocessor(case("ppo").path, on_bad_rows="null").transform_batch({"obs": OBS[:, :3]})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.none() | st.lists(st.none() | st.lists(st.none() | st.integers(0, 9), max_size=3), max_size=3)))
def test_a_row_is_read_alike_whatever_lies_beside_it(rows):
    rows = [*rows, [[1, 2], [3, 4]]]
    values, bad = to_numpy(pa.array(rows, pa.list_(pa.list_(pa.int64()))), (2, 2), "obs")
    for row, found, is_bad in zip(rows, values, bad, strict=True):
        whole = row is not None and [part and len(part) for part in row] == [2, 2] and None not in row[0] + row[1]
        assert is_bad != whole and (is_bad or found.tolist() == row)


def test_whole_numbers_as_labels_name_columns_and_not_positions(case):
    policy = Policy.from_checkpoint(case("lstm").path)
    named = pd.DataFrame({"e": [5] * 6, "t": range(6), **dict(zip("abcd", OBS.T))})
    expected = PolicyPreprocessor(policy, list("abcd"), "value", episode_column="e", step_column="t")
    numbered = named.set_axis([0, 5, 4, 3, 2, 1], axis=1)
    pre = PolicyPreprocessor(policy, np.array([4, 3, 2, 1]), "value", episode_column=0, step_column=5)
    for batch in (numbered, pa.table(numbered), dict(numbered)):
        found = pre.transform_batch(batch)["policy_value"]
        np.testing.assert_array_equal(found, expected.transform_batch(named)["policy_value"])


def test_categorical_episode_ids_may_differ_in_their_categories(case):
    golden = case("lstm").golden
    ids = golden["episode_id"].cast(pa.string())
    halves = pa.chunked_array([part.combine_chunks().dictionary_encode() for part in (ids[:30], ids[30:])])
    pre = PolicyPreprocessor(case("lstm").path, outputs=["action", "dist_inputs", "value"], **LOGGED)
    assert_matches(pre.transform_batch(golden.set_column(0, "episode_id", halves)))
