"""`split_vectors` gives the same numbers, one a column."""

import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from commands import ROOT, command
from spies import collect, random_table

from rl_preproc import InputError, PolicyPreprocessor, generate_features


def matrix(table, names):
    return np.stack([np.asarray(table[name], float) for name in names], 1)


def test_every_interface_gives_the_same_scalars_and_nulls(case, ray2, tmp_path):
    obs = random_table(300)["obs"].to_pylist()
    obs[7] = None
    table, path = pa.table({"id": np.arange(300), "obs": obs}), case("ppo").path
    options = {"outputs": ["embedding", "value"], "on_bad_rows": "null"}
    whole = PolicyPreprocessor(path, **options).transform_batch({"obs": obs})
    expected = np.column_stack([whole["policy_embedding"], whole["policy_value"]])
    pre = PolicyPreprocessor(path, split_vectors=True, **options)
    names = [*(f"policy_embedding_{i}" for i in range(expected.shape[1] - 1)), "policy_value"]
    assert pre.get_output_columns() == names

    pq.write_table(table, file := tmp_path / "in.parquet")
    features = generate_features(path, file, tmp_path / "out", split_vectors=True, engine="threads", **options)
    assert features.bad_rows == 1
    tables = [
        pre.transform_batch(table),
        pa.table(pre.transform_batch(table.to_batches()[0])),
        collect(pre.transform(ray.data.from_arrow([table[:9], table[9:]]))).sort_by("id"),
        collect(pre.read(file)).sort_by("id"),
        pq.read_table(features.path).sort_by("id"),
    ]
    for result in tables:
        assert result.column_names == ["id", "obs", *names]
        assert {(result[name].null_count, result[name].type) for name in names} == {(1, pa.float32())}
    for result in (*tables, pre.transform_batch(table.to_pandas()), pre.transform_batch(table.to_pydict())):
        np.testing.assert_allclose(matrix(result, names), expected, atol=1e-5)
    assert pre.transform_batch(table[:0]).schema == tables[0].schema


def test_a_wide_frame_keeps_its_index_and_draws_no_warning(case):
    pre = PolicyPreprocessor(case("cartpole").path, outputs="embedding", split_vectors=True)
    frame = random_table(3).to_pandas().set_axis([5, 5, 2])
    frame.attrs["source"] = "logs"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = pre.transform_batch(frame)
    assert (result.shape, list(result.index), result.attrs) == ((3, 258), [5, 5, 2], frame.attrs)


def test_a_nested_action_has_a_column_for_each_number(case):
    path, table = case("nested").path, case("nested").golden.select(["obs"])
    whole = PolicyPreprocessor(path).transform_batch(table.to_pydict())["policy_action"]
    split = PolicyPreprocessor(path, split_vectors=True).transform_batch(table)
    assert not any(pa.types.is_nested(kind) or hasattr(kind, "shape") for kind in split.schema.types[1:])
    np.testing.assert_array_equal(matrix(split, ["policy_action.move_0", "policy_action.move_1"]), whole["move"])
    np.testing.assert_array_equal(split["policy_action.pick.0"], whole["pick"]["0"])


def test_narrower_agents_have_nulls_on_the_right(case):
    table = case("team").golden.select(["agent_id", "obs"])
    options = {"agent_column": "agent_id", "outputs": "action"}
    whole = PolicyPreprocessor(case("team").path, **options).transform_batch(table)["policy_action"].to_pylist()
    pre = PolicyPreprocessor(case("team").path, split_vectors=True, **options)
    split, widths = pre.transform_batch(table).select(pre.get_output_columns()), set(map(len, whole))
    assert len(widths) > 1 and split.num_columns == max(widths)
    assert [list(row.values()) for row in split.to_pylist()] == [x + [None] * (max(widths) - len(x)) for x in whole]


def test_only_the_names_that_are_added_must_be_free(case):
    pre = PolicyPreprocessor(case("ppo").path, outputs="probs", split_vectors=True)
    assert "policy_probs_2" in pre.transform_batch({"obs": np.zeros((1, 4)), "policy_probs": [1]})
    with pytest.raises(InputError, match="already has a column 'policy_probs_1'"):
        pre.transform_batch({"obs": np.zeros((1, 4)), "policy_probs_1": [1]})


def test_a_job_stores_a_new_option_only_when_it_is_set(case, tmp_path):
    pq.write_table(random_table(3), tmp_path / "in.parquet")
    job = "features", case("ppo").path, tmp_path / "in.parquet", tmp_path / "out"
    first = json.loads((ROOT / "tests/data/features_v1/_manifest.json").read_text())["settings"]

    def settings():
        return json.loads((tmp_path / "out/_manifest.json").read_text())["settings"]

    command(*job)
    assert list(settings().items()) == list(first.items())  # Their order is part of the job's id.
    assert "split_vectors" in command(*job, "--split-vectors", code=1).stderr
    command(*job, "--split-vectors", "--overwrite")
    assert settings() == first | {"split_vectors": True}
