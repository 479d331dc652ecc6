"""Train a small PPO, then teach a student its actions with two Ray Train workers."""

import logging
import os
import tempfile

# Keep Ray on this machine, and quiet. It reads these when it is imported.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = "1"  # The usual eight are slow to start, and the files are few.
logging.captureWarnings(True)
logging.disable(logging.WARNING)

import ray
import ray.train.torch
import torch
from ray import train
from ray.rllib.algorithms.ppo import PPOConfig

from rl_preproc import Policy, PolicyPreprocessor, PolicyTorchTrainer, rollouts


def loop():
    student = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    model = ray.train.torch.prepare_model(student)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(5):
        for batch in train.get_dataset_shard("train").iter_torch_batches(batch_size=64, local_shuffle_buffer_size=9999):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["obs"]), batch["policy_action"]).backward()
            optimizer.step()
    held_out = train.get_dataset_shard("valid").iter_torch_batches()
    same = torch.cat([student(batch["obs"]).argmax(1) == batch["policy_action"] for batch in held_out])
    with tempfile.TemporaryDirectory() as folder:
        torch.save(student.state_dict(), f"{folder}/student.pt")
        metrics = {"agreement": same.float().mean().item(), "rows": len(same)}
        train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))


with tempfile.TemporaryDirectory() as work:
    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False

    print("1/3 Training PPO on CartPole")
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    config.rl_module(model_config={"fcnet_hiddens": [64, 64]})
    algo = config.training(train_batch_size_per_learner=2000, num_epochs=6, lr=1e-3).build_algo()
    for _ in range(4):
        algo.train()
    algo.save(f"{work}/ppo")
    algo.stop()

    print("2/3 Recording observations to Parquet")
    policy = Policy.from_checkpoint(f"{work}/ppo")
    for name, episodes, seed in (("train", 80, 0), ("valid", 20, 1000)):
        rollouts(policy, "CartPole-v1", episodes, seed).select_columns(["obs"]).write_parquet(f"{work}/{name}")

    print("3/3 Training a student on the policy's actions with two workers")
    result = PolicyTorchTrainer(
        loop,
        preprocessor=PolicyPreprocessor(policy, outputs=["action"]),
        datasets={name: ray.data.read_parquet(f"{work}/{name}") for name in ("train", "valid")},
        dataset_config=train.DataConfig(datasets_to_split=["train"]),
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=work),
    ).fit()
    print("Agreement with the policy: {agreement:.1%} of {rows:,} held-out rows".format(**result.metrics))
    ray.shutdown()
