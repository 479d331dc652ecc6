"""`PolicyPreprocessor.read`: files to a Dataset with the policy's columns."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from rllib_oracle import LOGGED, assert_matches
from spies import STEPS, collect, episode_table, random_table, rows_run, spied

from rl_preproc import InputError, PolicyPreprocessor, generate_features


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "logs").mkdir()
    return tmp_path / "logs"


@pytest.mark.parametrize("kind", ["parquet", "csv", "jsonl"])
def test_it_gives_what_features_writes(case, ray2, logs, tmp_path, kind):
    frame = pd.DataFrame({"id": ["007", "008", "009"], "obs": np.random.default_rng(0).normal(size=(3, 4)).tolist()})
    writers = {"parquet": frame.to_parquet, "csv": lambda file: frame.to_csv(file, index=False)}
    for day in (1, 2):
        (logs / f"day={day}").mkdir()
        writers.get(kind, lambda file: frame.to_json(file, orient="records", lines=True))(logs / f"day={day}/a.{kind}")
    path, outputs = case("box").path, ["action", "sampled_action"]
    expected = pq.read_table(generate_features(path, logs, tmp_path / "out", outputs=outputs, engine="threads").path)
    pre = PolicyPreprocessor(path, outputs=outputs)
    for paths in (logs, f"{logs}/day=*/*.{kind}", [logs.as_uri(), logs]):
        assert collect(pre.read(paths)).to_pylist() == expected.to_pylist()


def test_it_is_lazy_and_its_pieces_are_read_scored_and_written_in_one_task_each(
    case, ray2, logs, tmp_path, monkeypatch
):
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 250)
    pq.write_table(random_table(1000), logs / "a.parquet", row_group_size=10)
    ds = spied(PolicyPreprocessor(case("ppo").path), tmp_path).read(logs)
    assert not rows_run(tmp_path)
    ds.write_parquet(tmp_path / "out")
    assert "ReadLogs->MapBatches(apply_policy)->Write: 4 tasks" in ds.stats()
    assert sorted(pq.read_table(tmp_path / "out")["id"].to_pylist()) == list(range(1000))
    assert rows_run(tmp_path) == 1000


def test_episodes_may_lie_across_files(case, ray2, logs, monkeypatch):
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 5)
    golden = case("lstm_previous").golden
    for i in range(3):
        pq.write_table(golden.take(np.arange(i, len(golden), 3)[::-1]), logs / f"{i}.parquet")
    pre = PolicyPreprocessor(case("lstm_previous").path, outputs=["action", "dist_inputs", "value"], **LOGGED)
    found = collect(pre.read(logs))
    assert len(found) == len(golden) and found.column_names == [*golden.column_names, *pre.get_output_columns()]
    assert_matches(found)


def test_an_episode_larger_than_rays_blocks_stays_whole_and_in_order(case, ray2, logs, monkeypatch):
    monkeypatch.setattr(ray.data.DataContext.get_current().execution_options, "preserve_order", True)
    pre, table = PolicyPreprocessor(case("lstm").path, outputs="value", **STEPS), episode_table([70_000, *[30] * 99])
    repeated = pa.DictionaryArray.from_arrays(np.zeros(len(table), np.int32), ["x" * 3000]).cast(pa.string())
    assert repeated.nbytes > 1.5 * ray.data.DataContext.get_current().target_max_block_size
    pq.write_table(table.append_column("note", repeated), logs / "a.parquet")
    found = collect(pre.read(logs))
    assert found["id"] == table["id"]
    np.testing.assert_allclose(found["policy_value"], pre.transform_batch(table)["policy_value"], atol=1e-4)


@pytest.mark.parametrize("name", ["ppo", "lstm"])
def test_a_bad_row_is_named_with_its_file(case, ray2, logs, name):
    table = episode_table([4, 4]).to_pandas()
    table.at[6, "obs"] = np.float32([np.nan] * 4)
    table[:4].to_parquet(logs / "good.parquet")
    table[4:].to_parquet(logs / "worse.parquet")
    with pytest.raises(InputError, match=r"worse\.parquet: column 'obs'.*row 3"):
        PolicyPreprocessor(case(name).path, **STEPS).read(logs).materialize()


def test_a_wrong_schema_fails_at_once_and_no_rows_keep_their_columns(case, ray2, logs):
    pre = PolicyPreprocessor(case("ppo").path)
    pq.write_table(random_table(9, width=5), logs / "a.parquet")
    with pytest.raises(InputError, match="5 values a row"):
        pre.read(logs)
    pq.write_table(random_table(0), logs / "a.parquet")
    assert pre.read(logs).schema().names == ["id", "obs", "policy_action"]


def test_categorical_episode_ids_may_differ_from_file_to_file(case, ray2, logs, tmp_path):
    pre, table = PolicyPreprocessor(case("lstm").path, outputs="value", **STEPS), episode_table([2] * 200)
    for name, part in (("a", table[:201]), ("b", table[201:])):
        part.to_pandas().astype({"e": str}).astype({"e": "category"}).to_parquet(logs / f"{name}.parquet")
    written = generate_features(pre.policy, logs, tmp_path / "out", outputs="value", **STEPS).path
    for found in (collect(pre.read(logs)), pq.read_table(written)):
        values = found.select(["id", "policy_value"]).sort_by("id")["policy_value"]
        np.testing.assert_allclose(values, pre.transform_batch(table)["policy_value"], atol=1e-5)
