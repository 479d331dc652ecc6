"""Distil a policy into a small student network.

    python trainers/distill.py CHECKPOINT --output runs/student

The student sees the observation as the policy's network did, after its connectors. It learns the policy's
action probabilities for a Discrete action, and the env action for a Box.
"""

import math
from typing import Any

import click
import ddp
import launch
import ray
import torch
from gymnasium.spaces import Box, Discrete

from rl_preproc import InputError, Policy, PolicyPreprocessor, rollouts


def classify(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    action = batch["policy_action"]
    loss = torch.nn.functional.cross_entropy(logits, batch.get("policy_probs", action), reduction="none")
    return {"loss": loss, "agreement": logits.argmax(1) == action}


def regress(action: torch.Tensor, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    error = action - batch["policy_action"].flatten(1).float()
    return {"loss": error.square().mean(1), "absolute_error": error.abs().mean(1)}


@click.command(cls=ddp.Command, help=__doc__)
@click.argument("checkpoint")
@click.option("--train", help="Parquet with an `obs` column.  [default: the policy's own rollouts]")
@click.option("--valid", help="Held-out Parquet.  [default: further rollouts]")
@click.option("--env", help="For rollouts.  [default: the checkpoint's]")
@click.option("--episodes", default=100, help="Of rollouts to train on.")
def main(checkpoint: str, train: str | None, valid: str | None, env: str | None, episodes: int, **options: Any) -> None:
    policy = Policy.from_checkpoint(checkpoint)
    space = policy.action_space
    if not isinstance(space, Discrete | Box):
        raise click.UsageError(f"this program distils Discrete and Box actions, not {space}; edit `classify`.")
    discrete = isinstance(space, Discrete)
    outputs = ["processed_obs", "action", *(["probs"] if discrete and "probs" in policy.available_outputs else [])]
    logged = {"episode_column": "episode_id", "step_column": "t", "action_column": "action", "reward_column": "reward"}
    pre = PolicyPreprocessor(policy, outputs=outputs, **(logged if policy.has_memory else {}))  # type: ignore[arg-type]

    def data(name: str, path: str | None, count: int, seed: int) -> ray.data.Dataset:
        try:
            return ray.data.read_parquet(launch.absolute(path)) if path else rollouts(policy, env, count, seed)
        except InputError as error:
            raise click.UsageError(f"without --{name} its data comes from rollouts, but {error}") from error

    launch.connect()
    datasets = {
        "train": data("train", train, episodes, options["seed"]),
        "valid": data("valid", valid, max(episodes // 5, 2), options["seed"] + episodes),
    }
    width = math.prod(policy.module.observation_space.shape)
    problem = ddp.Problem(
        columns=pre.get_output_columns(),
        inputs=lambda batch: batch["policy_processed_obs"].flatten(1),
        widths=[
            width,
            *[options["hidden"]] * 2,
            int(space.n) if isinstance(space, Discrete) else math.prod(space.shape),
        ],
        score=classify if discrete else regress,
    )
    ddp.fit(problem, pre, datasets, options)


if __name__ == "__main__":
    main()
