"""Train a small PPO, then teach a student its actions with two Ray Train workers."""

import os
import tempfile

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps Ray on this machine. It is read when Ray is imported.

import ray
import ray.train.torch
import torch
from ray import train
from ray.rllib.algorithms.ppo import PPOConfig

from rl_preproc import Policy, PolicyPreprocessor, PolicyTorchTrainer, get_loader, rollouts, start_ray


def loop():
    student = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    model = ray.train.torch.prepare_model(student)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    batches = get_loader("train", batch_size=64, shuffle=True)
    for _ in range(5):
        for batch in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["obs"]), batch["policy_action"]).backward()
            optimizer.step()
    same = torch.cat([student(batch["obs"]).argmax(1) == batch["policy_action"] for batch in get_loader("valid")])
    counts = torch.tensor([same.sum(), len(same)])
    torch.distributed.all_reduce(counts)  # Each worker has seen its own share of the rows.
    agreed, rows = counts.tolist()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(student.state_dict(), f"{folder}/student.pt")
        metrics = {"agreement": agreed / rows, "rows": rows}
        train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))


with tempfile.TemporaryDirectory() as work:
    start_ray(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False)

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
        datasets={"train": f"{work}/train", "valid": f"{work}/valid"},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=work),
    ).fit()
    print("Agreement with the policy: {agreement:.1%} of {rows:,} held-out rows".format(**result.metrics))
    ray.shutdown()
