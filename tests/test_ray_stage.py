"""`PolicyPreprocessor.transform` on a real Ray."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from ray.data.context import ShuffleStrategy
from ray.data.preprocessors import Chain, Concatenator, StandardScaler
from rllib_oracle import LOGGED, assert_matches
from spies import STEPS, collect, episode_table, random_table, rows_run, spied

from rl_preproc import InputError, PolicyPreprocessor, SchedulingError


def test_it_works_in_a_chain(case, ray2):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 4)), columns=list("abcd"))
    pre = PolicyPreprocessor(case("ppo").path, outputs=["value"])
    chain = Chain(Concatenator(list("abcd"), "obs"), pre, StandardScaler(["policy_value"]))
    found = chain.fit_transform(ray.data.from_pandas(frame)).to_pandas()
    values = pre.policy.predict(np.stack(found["obs"]), "value")["value"]
    np.testing.assert_allclose(found["policy_value"].astype(float), (values - values.mean()) / values.std(), atol=1e-4)
    assert "policy_value" in chain.transform_batch(frame)


def test_one_block_is_shared_out_and_each_worker_unpacks_the_policy_once(case, ray2, tmp_path):
    pre = spied(PolicyPreprocessor(case("ppo").path), tmp_path)
    ds = ray.data.from_arrow(random_table(40_000))
    for _ in range(2):
        assert pre.transform(ds, batch_size=4000).materialize().num_blocks() == 10
    assert pre.broadcast.handle() is pre.broadcast.handle()
    assert rows_run(tmp_path) == 80_000
    assert {file.read_text() for file in tmp_path.glob("unpacked-*")} == {"."}
    assert pre.transform(ds).materialize().num_blocks() >= 2


def test_small_blocks_are_never_joined(case, ray2):
    pre, table = PolicyPreprocessor(case("ppo").path), random_table(1000)
    several = ray.data.from_arrow([table[:10], table[10:20], table[20:]])
    assert pre.transform(several, batch_size=10_000).materialize().num_blocks() == 3


@pytest.mark.parametrize("size", [-1, "auto"])
def test_a_batch_size_that_is_no_count_is_refused(case, ray2, size):
    with pytest.raises(InputError, match="batch_size is"):
        PolicyPreprocessor(case("ppo").path).transform(ray.data.from_arrow(random_table(9)), batch_size=size)


def test_a_limit_cuts_no_episode_short(case, ray2):
    golden = case("lstm").golden
    backwards = ray.data.from_arrow(golden.take(np.arange(len(golden))[::-1]))
    found = PolicyPreprocessor(case("lstm").path, outputs=["action", "dist_inputs", "value"], **LOGGED).transform(
        backwards
    )
    assert_matches(found.take_batch(2, batch_format="pyarrow"))


def test_a_wrong_schema_fails_on_the_driver(case, ray2, tmp_path):
    pq.write_table(random_table(9, width=5), tmp_path / "wide.parquet")
    ds = ray.data.read_parquet(tmp_path)
    with pytest.raises(InputError, match="5 values a row"):
        PolicyPreprocessor(case("ppo").path).transform(ds)
    with pytest.raises(InputError, match="no column 'state'"):
        PolicyPreprocessor(case("ppo").path, "state").transform(ds)


def test_a_bad_row_fails_the_job_with_the_packages_error(case, ray2):
    ds = ray.data.from_arrow(pa.table({"obs": [[0.0] * 4, [np.nan] * 4]}))
    with pytest.raises(InputError, match="column 'obs' has a null, NaN"):
        PolicyPreprocessor(case("ppo").path).transform(ds).materialize()


def test_a_batch_that_always_kills_its_worker_ends_in_an_error(case, ray2, tmp_path):
    pre = spied(PolicyPreprocessor(case("ppo").path), tmp_path, kills=99)
    with pytest.raises(SchedulingError, match="killed its worker 4 times"):
        pre.transform(ray.data.from_arrow(random_table(9))).materialize()


def test_a_killed_worker_changes_nothing(case, ray2, tmp_path):
    golden = case("lstm_previous").golden
    pre = PolicyPreprocessor(case("lstm_previous").path, outputs=["sampled_action"], **LOGGED)
    expected = pre.transform_batch(golden)
    found = spied(pre, tmp_path, kills=2).transform(ray.data.from_arrow(golden)).take_batch(999, batch_format="pyarrow")
    assert len(list(tmp_path.glob("killed-*"))) == 2
    assert found.sort_by([("episode_id", "ascending"), ("t", "ascending")]) == expected


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_where_there_is_none_is_refused(case, ray2):
    pre = PolicyPreprocessor(case("ppo").path, device="cuda")
    with pytest.raises(SchedulingError, match=r"needs 0.25 GPU.*has 0"):
        pre.transform(ray.data.from_arrow(random_table(9)))
    with pytest.raises(InputError, match="no GPU"):
        pre.transform_batch(random_table(9))


def test_the_users_dataset_keeps_its_context(case, ray2):
    ds = ray.data.from_arrow(case("lstm").golden)
    ds.context.shuffle_strategy = ShuffleStrategy.SORT_SHUFFLE_PULL_BASED
    before = dict(vars(ds.context))
    assert PolicyPreprocessor(case("lstm").path, **LOGGED).transform(ds).count() == ds.count()
    assert vars(ds.context) == before


@pytest.mark.parametrize("lazy", [False, True])
def test_episodes_stay_whole_and_in_order_above_rays_block_size(case, ray2, lazy):
    pre, table = PolicyPreprocessor(case("lstm").path, outputs="value", **STEPS), episode_table([3000, *[40] * 50])
    table = table.append_column("load", pa.array([b"x" * 1000] * len(table)))
    ds = ray.data.from_arrow([table[start : start + 1000] for start in range(0, len(table), 1000)])
    ds.context.target_max_block_size = 2**19  # A sixth of the first episode.
    ds.context.execution_options.preserve_order = True
    ds.context.default_hash_shuffle_parallelism = 8
    found = collect(pre.transform(ds.select_columns(table.column_names) if lazy else ds))
    assert found.select(table.column_names) == table and found.num_columns == table.num_columns + 1
    np.testing.assert_allclose(found["policy_value"], pre.transform_batch(table)["policy_value"], atol=1e-5)


def test_categorical_episode_ids_may_differ_from_block_to_block(case, ray2):
    pre, table = PolicyPreprocessor(case("lstm").path, outputs="value", **STEPS), episode_table([2] * 200)
    frames = [part.to_pandas().astype({"e": str}).astype({"e": "category"}) for part in (table[:201], table[201:])]
    for ds in (ray.data.from_pandas(frames), ray.data.from_arrow(list(map(pa.table, frames)))):
        found = pre.transform(ds).to_pandas().sort_values("id")["policy_value"].astype(float)
        np.testing.assert_allclose(found, pre.transform_batch(table)["policy_value"], atol=1e-5)


def test_it_outlives_its_checkpoint_a_pickle_and_a_restart_of_ray_on_one_cpu(case, start_ray, tmp_path):
    golden = case("lstm").golden
    folder = Path(shutil.copytree(case("lstm").path, tmp_path / "checkpoint"))
    pre = PolicyPreprocessor(folder, outputs=["action", "dist_inputs", "value"], **LOGGED)
    shutil.rmtree(folder)
    start_ray(2)
    pre.transform(ray.data.from_arrow(golden))
    assert_matches(pickle.loads(pickle.dumps(pre)).transform_batch(golden))
    start_ray(1)
    assert_matches(pre.transform(ray.data.from_arrow(golden)).take_batch(999, batch_format="pyarrow"))


def test_a_bad_vector_is_nan_in_every_interface_so_that_a_chain_keeps_its_width(case, ray2):
    table = pa.table({"obs": [[0.0] * 4, None, [1.0] * 3]})
    pre = PolicyPreprocessor(case("ppo").path, outputs=["probs", "value"], on_bad_rows="null")
    chain = Chain(pre, Concatenator(["policy_probs", "policy_value"], "x", flatten=True))
    for found in (
        chain.transform(ray.data.from_arrow(table)).to_pandas(),
        chain.transform_batch(table),
        chain.transform_batch(table.to_pandas()),
    ):
        assert np.isnan(np.stack(found["x"].tolist())).tolist() == [[False] * 4, [True] * 4, [True] * 4]
