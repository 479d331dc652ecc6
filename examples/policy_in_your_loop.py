"""Use a CartPole policy inside a plain TorchTrainer: python examples/policy_in_your_loop.py CHECKPOINT"""

import sys
import tempfile

import numpy as np
from ray import train
from ray.train.torch import TorchTrainer

from rl_preproc import Policy

if len(sys.argv) != 2:
    sys.exit(__doc__)


def loop(config):
    # A Policy pickles, and starts no actor, so it cannot wait for CPUs that the workers hold.
    policy = config["policy"]
    values = policy.predict(np.random.default_rng(0).normal(0, 0.05, (256, 4)), outputs=["value"])["value"]
    with tempfile.TemporaryDirectory() as folder:
        policy.save(folder)
        train.report({"mean_value": float(values.mean())}, checkpoint=train.Checkpoint.from_directory(folder))


with tempfile.TemporaryDirectory() as storage:
    result = TorchTrainer(
        loop,
        train_loop_config={"policy": Policy.from_checkpoint(sys.argv[1])},
        scaling_config=train.ScalingConfig(num_workers=1),
        run_config=train.RunConfig(storage_path=storage),
    ).fit()
    print(result.metrics, Policy.from_checkpoint(result.checkpoint))
