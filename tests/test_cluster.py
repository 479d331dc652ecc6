"""Several Ray nodes on loopback, under a head that has no CPUs."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import ray
from ray import train
from ray.cluster_utils import Cluster
from rllib_oracle import LOGGED
from spies import random_table, spied
from test_evaluate import env_of
from test_trainer import fit, small

from rl_preproc import CheckpointError, Policy, PolicyPreprocessor, PolicyTorchTrainer, evaluate, generate_features

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray supports clusters on Linux")


@pytest.fixture
def nodes(case):
    for name in ("lstm_previous", "user_connector", "ppo"):
        case(name)
    ray.shutdown()
    # Ray would take half a minute to notice a lost node.
    alert = {"health_check_period_ms": 1000, "health_check_failure_threshold": 3}
    head = {"num_cpus": 0, "include_dashboard": False, "_system_config": alert}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    try:
        ray.init(cluster.address, log_to_driver=False)  # Before the others exist, so the driver is on the head.
        for _ in range(2):
            cluster.add_node(num_cpus=1)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.slow
def test_every_job_runs_without_the_checkpoint_and_survives_a_lost_node(case, nodes, tmp_path):
    golden = case("lstm_previous").golden
    folder = shutil.copytree(case("lstm_previous").path, tmp_path / "checkpoint")
    policy = Policy.from_checkpoint(folder)
    shutil.rmtree(folder)
    env = env_of("lstm_previous")
    assert evaluate(policy, env, 8, workers=2).returns.tolist() == evaluate(policy, env, 8, workers=0).returns.tolist()
    pq.write_table(golden, tmp_path / "in.parquet")
    assert generate_features(policy, tmp_path / "in.parquet", tmp_path / "out", **LOGGED).rows == len(golden)
    _, ranks = fit(PolicyPreprocessor(policy, **LOGGED), {"train": ray.data.from_arrow(golden)}, tmp_path)
    assert [seen["rows"] for seen in ranks] == [len(golden) // 2 * 2] * 2

    pre = PolicyPreprocessor(policy, outputs=["sampled_action"], **LOGGED)
    expected = pre.transform_batch(golden)

    def lose_a_node():
        while not (busy := list(tmp_path.glob("rows-*"))):
            time.sleep(0.02)
        raylet = psutil.Process(int(busy[0].name.removeprefix("rows-"))).ppid()
        (node,) = [one for one in nodes.worker_nodes if one.all_processes["raylet"][0].process.pid == raylet]
        nodes.remove_node(node, allow_graceful=False)

    killer = threading.Thread(target=lose_a_node, daemon=True)
    killer.start()
    found = (
        spied(pre, tmp_path, pause=0.15).transform(ray.data.from_arrow(golden)).take_batch(999, batch_format="pyarrow")
    )
    killer.join(10)
    assert len(nodes.worker_nodes) == 1
    assert found.sort_by([("episode_id", "ascending"), ("t", "ascending")]) == expected


@pytest.mark.slow
def test_a_worker_that_holds_the_last_cpu_gets_the_data_of_lost_nodes(case, nodes, tmp_path):
    for index in range(2):
        pq.write_table(random_table(100_000), tmp_path / f"{index}.parquet")

    def loop():
        (tmp_path / "training").touch()
        while not (tmp_path / "lost").exists():
            time.sleep(0.1)
        batches = train.get_dataset_shard("train").iter_batches(batch_size=10**5)
        (tmp_path / "rows").write_text(str(sum(len(batch["policy_action"]) for batch in batches)))

    def wait_for(condition):
        while fitting.is_alive() and not condition():
            time.sleep(0.1)

    trainer = PolicyTorchTrainer(
        loop,
        preprocessor=PolicyPreprocessor(case("ppo").path),
        datasets={"train": ray.data.read_parquet(list(map(str, tmp_path.glob("*.parquet"))))},
        # The worker's node joins after the policy has run, so it holds none of the result.
        scaling_config=train.ScalingConfig(resources_per_worker={"CPU": 1, "late": 1}),
        check_resources=False,
        run_config=train.RunConfig(storage_path=str(tmp_path)),
    )
    fitting = threading.Thread(target=trainer.fit, daemon=True)  # Only the main thread can add a node.
    fitting.start()
    wait_for(lambda: isinstance(trainer.datasets.get("train"), ray.data.dataset.MaterializedDataset))
    blocks = trainer.datasets["train"].to_arrow_refs()
    holders = {node for place in ray.experimental.get_object_locations(blocks).values() for node in place["node_ids"]}
    assert holders and ray.get_runtime_context().get_node_id() not in holders
    lost = list(nodes.worker_nodes)
    nodes.add_node(num_cpus=1, resources={"late": 1})
    wait_for((tmp_path / "training").exists)
    for node in lost:
        nodes.remove_node(node, allow_graceful=False)
    (tmp_path / "lost").touch()
    fitting.join(120)
    assert (tmp_path / "rows").read_text() == "200000" and not list(tmp_path.glob("rl-preproc-data-*"))


def test_a_users_class_travels_and_what_it_imports_is_named(case, ray2, tmp_path, monkeypatch):
    source = "import user_classes\n{}\nclass Squares(user_classes.Squares):\n    def extra(self): return {}\n"
    (tmp_path / "only_here.py").write_text(source.format("", "0"))
    (tmp_path / "also_here.py").write_text(source.format("import only_here", "only_here"))
    monkeypatch.syspath_prepend(tmp_path)
    ds = ray.data.from_arrow(random_table(9))

    def count(module):
        classes = {"Squares": __import__(module).Squares}
        return PolicyPreprocessor(case("user_connector").path, trust_code=True, classes=classes).transform(ds).count()

    assert count("only_here") == 9
    with pytest.raises(CheckpointError, match=r"'only_here'.*py_modules"):
        count("also_here")


@pytest.fixture
def autoscaling(case, tmp_path):
    """Ray's fake autoscaler. Ray's own helper for it would stop every Ray on the machine."""
    case("ppo")
    ray.shutdown()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = {
        "cluster_name": "fake",
        "max_workers": 1,
        "provider": {"type": "fake_multinode", "use_node_id_as_ip": True, "disable_node_updaters": True,
                     "disable_launch_config_check": True, "gcs_address": f"127.0.0.1:{port}"},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": {"CPU": 2}, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
        "auth": {}, "upscaling_speed": 1.0, "idle_timeout_minutes": 5, "docker": {}, "file_mounts": {},
        "cluster_synced_files": [], "file_mounts_sync_continuously": False, "rsync_exclude": [], "rsync_filter": [],
        **{f"{name}_commands": [] for name in ("initialization", "setup", "head_setup", "worker_setup")},
        "head_start_ray_commands": [], "worker_start_ray_commands": [],
    }  # fmt: skip
    (tmp_path / "cluster.json").write_text(json.dumps(config))
    start = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=1", f"--port={port}"]
    start += ["--include-dashboard=false", f"--autoscaling-config={tmp_path / 'cluster.json'}"]
    settings = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "PYTHONUNBUFFERED": "1"}
    settings["RAY_TMPDIR"] = os.environ["RAY_TMPDIR"] + "/a"  # Or later tests would look for this cluster.
    with subprocess.Popen(start, env={**os.environ, **settings}, stdout=subprocess.PIPE, text=True) as head:
        try:
            assert any("--block" in line for line in head.stdout)
            ray.init(f"127.0.0.1:{port}", log_to_driver=False)
            yield
        finally:
            ray.shutdown()
            for process in [psutil.Process(head.pid), *psutil.Process(head.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.slow
def test_a_plan_that_growth_can_satisfy_is_not_refused(case, autoscaling, tmp_path):
    assert ray.cluster_resources()["CPU"] == 1
    _, ranks = fit(PolicyPreprocessor(case("ppo").path), small(), tmp_path, stream=True)
    assert [seen["rows"] for seen in ranks] == [20, 20]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_data_three_times_the_object_store_goes_through(case, start_ray, tmp_path, stream):
    pre, store, rows = PolicyPreprocessor(case("ppo").path), 80 * 2**20, 3000

    def widen(batch):
        return {
            **batch,
            "obs": np.ones((len(batch["id"]), 4)),
            "load": np.ones((len(batch["id"]), 3 * store // rows), "u1"),
        }

    start_ray(4, object_store_memory=store)
    ds = ray.data.range(rows, override_num_blocks=30).map_batches(widen)
    _, ranks = fit(pre, {"train": ds}, tmp_path, stream=stream)
    assert [seen["rows"] for seen in ranks] == [rows, rows]
