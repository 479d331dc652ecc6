"""Whole programs, timed from start to exit: python programs.py NAME CHECKPOINT INPUT OUTPUT.

Each imports only what it needs, since start-up counts.
"""

import sys
import tempfile
from pathlib import Path

import ray


def connect():
    # The rivals' functions live beside this file, which local workers can import from.
    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)


def transform_copy(checkpoint, source, output):
    """No policy at all: what Ray's start, read and write cost."""
    connect()
    ray.data.read_parquet(source).write_parquet(output)


def _staged_by_hand(checkpoint, source):
    def stage(table):
        import by_hand  # Only the workers need torch and RLlib.

        return by_hand.arrow_stage(table, checkpoint)

    ds = ray.data.read_parquet(source).repartition(target_num_rows_per_block=1_000_000)
    return ds.map_batches(stage, batch_format="pyarrow", batch_size=None, zero_copy_batch=True)


def transform_hand(checkpoint, source, output):
    connect()
    _staged_by_hand(checkpoint, source).write_parquet(output)


def transform_product(checkpoint, source, output, **columns):
    from rl_preproc import PolicyPreprocessor

    connect()
    PolicyPreprocessor(checkpoint, **columns).transform(ray.data.read_parquet(source)).write_parquet(output)


def read_product(checkpoint, source, output, **columns):
    from rl_preproc import PolicyPreprocessor

    connect()
    PolicyPreprocessor(checkpoint, **columns).read(source).write_parquet(output)


def episodes_read(checkpoint, source, output):
    read_product(checkpoint, source, output, episode_column="episode_id", step_column="t")


def episodes_hand(checkpoint, source, output):
    def stage(table):
        import by_hand

        return by_hand.episode_stage(table, checkpoint)

    connect()
    groups = ray.data.read_parquet(source).groupby("episode_id", num_partitions=16)
    groups.map_groups(stage, batch_format="pyarrow").write_parquet(output)


def episodes_product(checkpoint, source, output):
    transform_product(checkpoint, source, output, episode_column="episode_id", step_column="t")


def _loop(config):
    import torch
    from ray import train

    network = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    model = ray.train.torch.prepare_model(network)
    optimizer, total = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(1, dtype=torch.int64)
    for _ in range(5):
        for batch in config["batches"]():
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["obs"]), batch["policy_action"]).backward()
            optimizer.step()
            total += batch["policy_action"].sum()
    torch.distributed.all_reduce(total)
    if train.get_context().get_world_rank() == 0:
        Path(config["output"]).write_text(str(total.item()))


def _fit(trainer, ds, batches, output, **options):
    from ray import train

    scaling = train.ScalingConfig(num_workers=2)
    with tempfile.TemporaryDirectory() as storage:
        options |= {"scaling_config": scaling, "run_config": train.RunConfig(storage_path=storage)}
        config = {"batches": batches, "output": output}
        trainer(_loop, train_loop_config=config, datasets={"train": ds}, **options).fit()


def _tensors_by_hand(checkpoint, source):
    def tensors(table):
        import by_hand

        return {"obs": by_hand.matrix(table["obs"]), "policy_action": table["policy_action"].to_numpy()}

    return _staged_by_hand(checkpoint, source).map_batches(tensors, batch_format="pyarrow", batch_size=None)


def train_materialized(checkpoint, source, output):
    from ray.train.torch import TorchTrainer

    def batches():
        shard = ray.train.get_dataset_shard("train")
        return shard.iter_torch_batches(batch_size=256, local_shuffle_buffer_size=50_000)

    connect()
    _fit(TorchTrainer, _tensors_by_hand(checkpoint, source).materialize(), batches, output)


def train_product(checkpoint, source, output):
    from rl_preproc import PolicyPreprocessor, PolicyTorchTrainer, get_loader

    def batches():
        return get_loader("train", batch_size=256, shuffle=True, columns=["obs", "policy_action"])

    connect()
    _fit(PolicyTorchTrainer, source, batches, output, preprocessor=PolicyPreprocessor(checkpoint))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
