"""Distil a policy into a small student network.

    python trainers/distill.py CHECKPOINT --output runs/student

The student learns the policy's action probabilities for a Discrete action, and the env action for a Box. It is stored
behind the teacher's filter and flattening, so the path on the last line is a policy that takes raw observations:

    rl-preproc evaluate PATH
"""

import functools
import math
from pathlib import Path
from typing import Any

import click
import ddp
import numpy as np
import pyarrow as pa
import ray
import torch
from gymnasium.spaces import Box, Discrete
from ray.train import Checkpoint

from rl_preproc import CheckpointError, InputError, Policy, PolicyPreprocessor, evaluate, rollouts, start_ray

COMPARED_EPISODES = 20
LOGGED = {"episode_column": "episode_id", "step_column": "t", "action_column": "action", "reward_column": "reward"}


def as_vectors(processed_obs: torch.Tensor) -> torch.Tensor:
    return processed_obs.reshape(processed_obs.shape[0], -1)


def classify(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    action = batch["policy_action"]
    loss = torch.nn.functional.cross_entropy(logits, batch.get("policy_probs", action), reduction="none")
    return {"loss": loss, "agreement": logits.argmax(1) == action}


def regress(action: torch.Tensor, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    error = action - as_vectors(batch["policy_action"]).float()
    return {"loss": error.square().mean(1), "absolute_error": error.abs().mean(1)}


class Student(torch.nn.Module):
    """From raw observations to logits, or to an action within its bounds."""

    def __init__(self, teacher: Policy, network: torch.nn.Module) -> None:
        super().__init__()
        self.steps, self.network, self.space = teacher.layer("processed_obs"), network, teacher.action_space

    def forward(self, obs: object) -> torch.Tensor:
        output = self.network(as_vectors(self.steps(obs, state=None)["processed_obs"]))
        if isinstance(self.space, Box):
            return output.clamp(torch.tensor(self.space.low.ravel()), torch.tensor(self.space.high.ravel()))
        return output


def store(teacher: Policy, env: str | None, network: torch.nn.Module, folder: Path | Checkpoint) -> None:
    env_id, env_config = env, None
    if env is None and teacher.env_config is not None:
        env_id, env_config = teacher.env_id, teacher.env_config
    spaces = teacher.observation_space, teacher.action_space
    Policy.from_torch(Student(teacher, network), *spaces, env_id=env_id, env_config=env_config).save(folder)


def stored_student(teacher: Policy, env: str | None, checkpoint: Checkpoint) -> Policy:
    try:
        return Policy.from_checkpoint(checkpoint)
    except CheckpointError:  # A run that had already finished, from a release that stored only model.pt.
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"), map_location="cpu", weights_only=True)
    network = ddp.mlp(saved["widths"])
    network.load_state_dict(saved["model"])
    store(teacher, env, network, checkpoint)
    return Policy.from_checkpoint(checkpoint)


def compare(student: Policy, teacher: Policy, env: str | None, seed: int) -> None:
    try:
        ours, theirs = (evaluate(policy, env, COMPARED_EPISODES, seed, workers=0) for policy in (student, teacher))
    except InputError as error:
        click.echo(f"The returns are not compared: {error}", err=True)
        return
    means = f"student {ours.returns.mean():.5g}, teacher {theirs.returns.mean():.5g}"
    click.echo(f"Mean return of {COMPARED_EPISODES} episodes: {means}")


def output_width(teacher: Policy) -> int:
    space = teacher.action_space
    if isinstance(space, Box):
        return math.prod(space.shape)
    if isinstance(space, Discrete) and space.start == 0:
        return int(space.n)
    raise click.UsageError(f"this program distils Box actions and Discrete ones from 0, not {space}; edit `classify`.")


def input_width(teacher: Policy) -> int:
    seen = teacher.predict([teacher.observation_space.sample()], "processed_obs", state=None)["processed_obs"]
    if not isinstance(seen, np.ndarray):
        raise click.UsageError("this policy's network takes a Dict or Tuple, and the student one vector; edit `main`.")
    return seen.size


def connectors_read_history(teacher: Policy) -> bool:
    """An LSTM's state is not needed to process an observation, but that of a connector, named "step...", is."""
    return any(key.startswith("step") for key in teacher.initial_state(1))


def with_obs_columns(table: pa.Table, names: list[str]) -> pa.Table:
    """Rollouts, with their observations in the columns that the user's files have."""
    obs, table = table["obs"], table.drop_columns("obs")
    if len(names) == 1:
        return table.append_column(names[0], obs)
    for name, values in zip(names, np.reshape(obs.to_pylist(), (len(obs), -1)).T):
        table = table.append_column(name, pa.array(values))
    return table


def split_names(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[str] | None:
    # None by default, which is also what the settings of a run from before this option say.
    return [name.strip() for text in texts for name in text.split(",")] or None


@click.command(cls=ddp.Command, help=__doc__)
@click.argument("checkpoint")
@click.option("--train", help="Logs: Parquet, CSV or JSON Lines.  [default: the policy's own rollouts]")
@click.option("--valid", help="Held-out logs.  [default: further rollouts]")
@click.option(
    "--obs",
    "--obs-column",
    "obs",
    multiple=True,
    callback=split_names,
    metavar="COL[,COL...]",
    help="The observation's column, or its scalar columns in order.  [default: obs]",
)
@click.option("--env", help="For rollouts, and for comparing returns.  [default: the checkpoint's]")
@click.option("--episodes", default=100, help="Of rollouts to train on.")
def main(
    checkpoint: str,
    train: str | None,
    valid: str | None,
    obs: list[str] | None,
    env: str | None,
    episodes: int,
    **options: Any,
) -> None:
    teacher = Policy.from_checkpoint(checkpoint)
    widths = [input_width(teacher), options["hidden"], options["hidden"], output_width(teacher)]
    discrete = isinstance(teacher.action_space, Discrete)
    outputs = ["processed_obs", "action"]
    if "probs" in teacher.available_outputs:
        outputs.append("probs")
    columns: dict[str, Any] = dict(LOGGED) if teacher.has_memory else {}
    if obs:
        columns["obs_column"] = obs if len(obs) > 1 else obs[0]
    pre = PolicyPreprocessor(teacher, outputs=outputs, **columns)

    problem = ddp.Problem(
        columns=pre.get_output_columns(),
        inputs=lambda batch: as_vectors(batch["policy_processed_obs"]),
        widths=widths,
        score=classify if discrete else regress,
        store=functools.partial(store, teacher, env),
    )
    if connectors_read_history(teacher):
        problem.store = None
        click.echo(
            "The teacher's FrameStacking or PrevActionsPrevRewards reads earlier steps, which a stored student cannot. "
            "Checkpoints will hold only model.pt, whose input is the teacher's processed_obs.",
            err=True,
        )

    def played(name: str, count: int, seed: int) -> ray.data.Dataset:
        if obs and len(obs) > 1 and not isinstance(teacher.observation_space, Box):
            raise click.UsageError(f"only rollouts of a Box can be spread over the columns of --obs; pass --{name}.")
        try:
            ds = rollouts(teacher, env, count, seed)
        except InputError as error:
            raise click.UsageError(f"without --{name} its data comes from rollouts, but {error}") from error
        return ds.map_batches(with_obs_columns, fn_args=[obs], batch_size=None, batch_format="pyarrow") if obs else ds

    start_ray()
    seed, valid_episodes = options["seed"], max(episodes // 5, 2)
    datasets = {
        "train": train or played("train", episodes, seed),
        "valid": valid or played("valid", valid_episodes, seed + episodes),
    }
    result = ddp.fit(problem, pre, datasets, options)
    if problem.store:
        unseen_seed = seed + episodes + valid_episodes
        compare(stored_student(teacher, env, result.checkpoint), teacher, env, unseen_seed)
    ddp.report(result)


if __name__ == "__main__":
    main()
