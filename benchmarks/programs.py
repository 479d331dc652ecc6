"""Whole programs, timed from start to exit: python programs.py NAME CHECKPOINT INPUT OUTPUT.

Each imports only what it needs, since start-up counts.
"""

import sys
import tempfile
from pathlib import Path

import ray


def connect(cpus=2):
    # The rivals' functions live beside this file, which local workers can import from.
    ray.init("local", num_cpus=cpus, include_dashboard=False, log_to_driver=False)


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

    model = ray.train.torch.prepare_model(torch.nn.Linear(4, 2))
    optimizer, total = torch.optim.SGD(model.parameters(), 0.1), torch.zeros(1, dtype=torch.int64)
    for _ in range(5):
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=8192):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["obs"]), batch["policy_action"]).backward()
            optimizer.step()
            total += batch["policy_action"].sum()
    torch.distributed.all_reduce(total)
    Path(config["output"]).write_text(str(total.item()))


def _fit(trainer, ds, output, **options):
    from ray import train

    scaling = train.ScalingConfig(num_workers=2)
    with tempfile.TemporaryDirectory() as storage:
        options |= {"scaling_config": scaling, "run_config": train.RunConfig(storage_path=storage)}
        trainer(_loop, train_loop_config={"output": output}, datasets={"train": ds}, **options).fit()


def _tensors_by_hand(checkpoint, source):
    def tensors(table):
        import by_hand

        return {"obs": by_hand.matrix(table["obs"]), "policy_action": table["policy_action"].to_numpy()}

    return _staged_by_hand(checkpoint, source).map_batches(tensors, batch_format="pyarrow", batch_size=None)


def train_streamed(checkpoint, source, output):
    from ray.train.torch import TorchTrainer

    connect(cpus=4)  # With two, the workers would hold both and the stream would stall.
    _fit(TorchTrainer, _tensors_by_hand(checkpoint, source), output)


def train_materialized(checkpoint, source, output):
    from ray.train.torch import TorchTrainer

    connect()
    _fit(TorchTrainer, _tensors_by_hand(checkpoint, source).materialize(), output)


def train_product(checkpoint, source, output):
    from rl_preproc import PolicyPreprocessor, PolicyTorchTrainer

    connect()
    _fit(PolicyTorchTrainer, ray.data.read_parquet(source), output, preprocessor=PolicyPreprocessor(checkpoint))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
