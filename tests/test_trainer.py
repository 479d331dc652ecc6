"""`PolicyTorchTrainer` finishes, or fails at once with the arithmetic."""

import json
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray import train, tune
from ray.data.preprocessors import Chain, Concatenator
from rllib_oracle import LOGGED, assert_matches
from spies import random_table, rows_run, spied

import rl_preproc
from rl_preproc import InputError, Policy, PolicyPreprocessor, PolicyTorchTrainer, SchedulingError
from rl_preproc.cluster import capacity
from rl_preproc.training.tensors import TensorColumns


def two_epochs(config):
    seen = {"rows": 0}
    for _ in range(2):
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=10):
            seen["rows"] += len(batch["t" if "t" in batch else "id"])
            seen["shapes"] = {name: list(x.shape[1:]) for name, x in batch.items()}
            if "valid" in config and "valid" not in seen:  # In the middle of an epoch.
                seen["valid"] = sum(len(x["t"]) for x in train.get_dataset_shard("valid").iter_torch_batches())
    seen |= config.get("extra", dict)()
    Path(config["folder"], f"rank-{train.get_context().get_world_rank()}").write_text(json.dumps(seen))
    with tempfile.TemporaryDirectory() as folder:
        rl_preproc.get_preprocessor().save(folder)
        first = train.get_context().get_world_rank() == 0
        train.report({}, checkpoint=train.Checkpoint.from_directory(folder) if first else None)


def fit(pre, datasets, folder, workers=2, extra=dict, gpu=False, **options):
    result = PolicyTorchTrainer(
        two_epochs,
        preprocessor=pre,
        datasets=datasets,
        train_loop_config={"folder": str(folder), "extra": extra, **dict.fromkeys(datasets)},
        scaling_config=train.ScalingConfig(num_workers=workers, use_gpu=gpu),
        run_config=train.RunConfig(storage_path=str(folder)),
        **options,
    ).fit()
    return result, [json.loads(file.read_text()) for file in sorted(Path(folder).glob("rank-*"))]


def small():
    return {"train": ray.data.from_items(random_table(20).to_pylist())}


@pytest.mark.slow
def test_two_workers_on_two_cpus_reuse_one_pass_of_the_policy(case, ray2, tmp_path):
    path, cartpole = case("filtered").path, case("cartpole").path
    pq.write_table(random_table(1000), tmp_path / "data.parquet")
    pre = spied(PolicyPreprocessor(path, outputs=["action", "dist_inputs", "value"]), tmp_path)

    def extra():
        policy = Policy.from_checkpoint(cartpole)
        returns = [rl_preproc.evaluate(policy, episodes=4, workers=n).returns.tolist() for n in (None, 2)]
        return {"fingerprint": rl_preproc.get_policy().fingerprint, "returns": returns}

    result, ranks = fit(pre, {"train": tmp_path / "data.parquet"}, tmp_path, extra=extra)
    assert [seen["rows"] for seen in ranks] == [1000, 1000]
    assert rows_run(tmp_path) == 1000
    assert ranks[0]["shapes"] == {
        "id": [],
        "obs": [4],
        "policy_action": [2],
        "policy_dist_inputs": [4],
        "policy_value": [],
    }
    assert ranks[1]["fingerprint"] == pre.policy.fingerprint
    assert ranks[1]["returns"] == [rl_preproc.evaluate(cartpole, episodes=4, workers=0).returns.tolist()] * 2
    assert_matches(PolicyPreprocessor.load(result.checkpoint).transform_batch(case("filtered").golden))


@pytest.mark.parametrize(
    ("options", "arithmetic"),
    [
        ({"stream": True}, r"needs 3 CPU \(2 x 1 for Train workers \+ 1 x 1 for reading.*has 2.*stream=False"),
        ({"workers": 3}, "needs 3 CPU.*has 2"),
        ({"gpu": True}, "needs 2 GPU.*has 0"),
    ],
)
def test_a_plan_that_cannot_fit_is_refused(case, ray2, tmp_path, options, arithmetic):
    with pytest.raises(SchedulingError, match=arithmetic):
        fit(PolicyPreprocessor(case("ppo").path), small(), tmp_path, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_fewer_rows_than_workers_is_an_error(case, ray2, tmp_path, stream):
    datasets = {"train": ray.data.from_arrow(random_table(1))}
    with pytest.raises(InputError, match="1 rows, fewer than the 2 workers"):
        fit(PolicyPreprocessor(case("ppo").path), datasets, tmp_path, stream=stream, check_resources=False)


def test_a_busy_cluster_is_waited_for_aloud_until_the_deadline(case, ray2, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("rl_preproc.cluster.capacity._REMINDER_S", 0.5)
    actor = ray.remote(num_cpus=1)(type("Holder", (), {"ready": lambda self: True})).remote()
    ray.get(actor.ready.remote())
    pre = PolicyPreprocessor(case("ppo").path)
    try:
        with pytest.raises(SchedulingError, match=r"has free 1.*algo.stop.*Gave up after 2 s"):
            fit(pre, small(), tmp_path, resource_timeout=2)
        assert caplog.text.count("Waiting for up to") >= 2
        threading.Timer(2, ray.kill, [actor]).start()
        capacity.wait_for([capacity.Need("a job", {"CPU": 2})], "", 60)
    finally:
        ray.kill(actor)


def _tune(pre, folder, workers, trials):
    def trial(config):
        try:
            _, ranks = fit(pre, small(), tempfile.mkdtemp(dir=folder), workers, resource_timeout=3)
            tune.report({"outcome": str(ranks[0]["rows"])})
        except SchedulingError as error:
            tune.report({"outcome": str(error)})

    run = tune.RunConfig(storage_path=str(folder), verbose=0)
    results = tune.Tuner(trial, tune_config=tune.TuneConfig(num_samples=trials), run_config=run).fit()
    return sorted(result.metrics["outcome"] for result in results)


def test_a_tune_trials_own_cpu_is_counted(case, ray2, tmp_path):
    (outcome,) = _tune(PolicyPreprocessor(case("ppo").path), tmp_path, workers=2, trials=1)
    assert "needs 3 CPU (1 x 1 for the Tune trial" in outcome


def test_trials_that_hold_every_cpu_between_them_do_not_hang(case, ray2, tmp_path):
    outcomes = _tune(PolicyPreprocessor(case("ppo").path), tmp_path, workers=1, trials=2)
    assert "max_concurrent_trials" in outcomes[1]
    assert outcomes[0] == "40" or "max_concurrent_trials" in outcomes[0]


@pytest.mark.slow
@pytest.mark.xdist_group("3 cpus")
def test_a_recurrent_stream_with_validation_runs_on_one_spare_cpu(case, start_ray, tmp_path):
    golden = case("lstm").golden
    start_ray(3)
    datasets = {name: ray.data.from_arrow(golden) for name in ("train", "valid")}
    _, ranks = fit(PolicyPreprocessor(case("lstm").path, **LOGGED), datasets, tmp_path, stream=True)
    assert [(seen["rows"], seen["valid"]) for seen in ranks] == [(len(golden) // 2 * 2, len(golden) // 2)] * 2


@pytest.mark.slow
@pytest.mark.xdist_group("3 cpus")
def test_elastic_workers_leave_a_cpu_for_a_chains_stream_of_files(case, start_ray, tmp_path):
    (tmp_path / "in.csv").write_text("id,a,b,c,d\n" + "1,0.5,0,0,1\n" * 20)
    chain = Chain(Concatenator(list("abcd"), "obs"), PolicyPreprocessor(case("ppo").path))
    start_ray(3)

    def loop():
        rows = sum(len(batch["policy_action"]) for batch in train.get_dataset_shard("train").iter_torch_batches())
        (tmp_path / f"rank-{train.get_context().get_world_rank()}").write_text(str(rows))

    PolicyTorchTrainer(
        loop,
        preprocessor=chain,
        datasets={"train": tmp_path / "in.csv"},
        stream=True,
        scaling_config=train.ScalingConfig(num_workers=(2, 3)),
        run_config=train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    assert [file.read_text() for file in tmp_path.glob("rank-*")] == ["10", "10"]


def test_nested_columns_arrive_as_tensors_on_one_cpu(case, start_ray, tmp_path):
    golden = case("nested").golden.select(["t", "obs"])
    start_ray(1)
    _, (seen,) = fit(PolicyPreprocessor(case("nested").path), {"train": ray.data.from_arrow(golden)}, tmp_path, 1)
    assert seen["shapes"].items() >= {"obs.b.2": [2, 2], "policy_action.move": [2], "policy_action.pick.0": []}.items()


def test_every_iterator_gets_whole_arrays_and_a_bad_row_is_nan(case, ray2):
    pre = PolicyPreprocessor(case("cnn").path, outputs=["embedding", "processed_obs"], on_bad_rows="null")
    table = pre.transform_batch(pa.table({"obs": [[0.5] * 100, None]}))
    ds = ray.data.from_arrow(TensorColumns([pre.stage]).convert(table))
    for (batch,) in (ds.iter_batches(), ds.iter_torch_batches()):
        assert batch["obs"].shape == batch["policy_processed_obs"].shape == (2, 10, 10, 1)
        for values in map(np.asarray, batch.values()):
            assert np.isfinite(values[0]).all() and np.isnan(values[1]).all()


@pytest.mark.parametrize(("kind", "blank"), [(pa.uint8(), 0), (pa.float32(), np.nan)])
def test_a_bad_observation_never_shows_another_rows_values_or_changes_a_type(case, ray2, kind, blank):
    pre = PolicyPreprocessor(case("ppo").path, outputs=["probs"], on_bad_rows="null")
    table = pa.table({"obs": pa.array([[1, 2, 3, 1], None, [2, 2], [2, None, 2, 2]], pa.list_(kind))})
    tensors = TensorColumns([pre.stage])
    mixed, good, bad = (tensors.convert(pre.transform_batch(part)) for part in (table, table[:1], table[1:2]))
    np.testing.assert_array_equal(mixed["obs"].chunk(0).to_numpy(), [[1, 2, 3, 1], *[[blank] * 4] * 3])
    assert mixed.schema == good.schema == bad.schema
