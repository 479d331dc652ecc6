"""The data-parallel loop and the options that distill.py and supervised.py share. Copy it along with them."""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import launch
import ray
import ray.train.torch
import torch
from ray import train

from rl_preproc import PolicyPreprocessor, PolicyTorchTrainer, get_preprocessor

FORMAT_VERSION = 1


@dataclass
class Problem:
    """What to learn. `score` gives each metric a value for each row, and "loss" is the one minimised."""

    columns: list[str]
    inputs: Callable[[dict[str, torch.Tensor]], torch.Tensor]
    widths: list[int]
    score: Callable[[torch.Tensor, dict[str, torch.Tensor]], dict[str, torch.Tensor]]


def mlp(widths: list[int]) -> torch.nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (torch.nn.Linear(a, b), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


def summary(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in metrics.items()
    )


def loop(config: dict[str, Any]) -> None:
    problem: Problem = config["problem"]
    torch.manual_seed(config["seed"])
    network = mlp(problem.widths)
    model = ray.train.torch.prepare_model(network)
    optimizer, done = torch.optim.Adam(model.parameters(), config["lr"]), 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "model.pt"), map_location="cpu", weights_only=True)
        network.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["epoch"]

    def batches(name: str, **options: Any) -> Any:
        def collate(batch: dict[str, Any]) -> dict[str, torch.Tensor]:
            device = ray.train.torch.get_device()
            return {key: torch.tensor(batch[key], device=device) for key in problem.columns}

        return map(collate, train.get_dataset_shard(name).iter_batches(batch_size=config["batch_size"], **options))

    for epoch in range(done + 1, config["epochs"] + 1):
        model.train()
        for batch in batches("train", local_shuffle_buffer_size=50_000, local_shuffle_seed=config["seed"] + epoch):
            optimizer.zero_grad()
            problem.score(model(problem.inputs(batch)), batch)["loss"].mean().backward()
            optimizer.step()

        with tempfile.TemporaryDirectory() as folder:
            if train.get_context().get_world_rank() > 0:
                train.report({})
                continue
            # One worker scores all of the validation set, since Ray's equal split would drop some rows.
            network.eval()
            sums, rows = dict[str, float](), 0
            with torch.no_grad():
                for batch in batches("valid"):
                    scores = problem.score(network(problem.inputs(batch)), batch)
                    rows += len(scores["loss"])
                    sums = {name: sums.get(name, 0) + values.sum().item() for name, values in scores.items()}
            metrics = {"epoch": epoch, "valid_rows": rows, **{f"valid_{k}": total / rows for k, total in sums.items()}}
            if not math.isfinite(metrics["valid_loss"]):
                raise FloatingPointError(f"the loss is {metrics['valid_loss']} in epoch {epoch}. Lower --lr.")
            click.echo(summary(metrics), err=True)
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save({"format_version": FORMAT_VERSION, "widths": problem.widths, **state}, Path(folder, "model.pt"))
            get_preprocessor().save(folder)
            train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))


def fit(problem: Problem, pre: PolicyPreprocessor, datasets: dict[str, Any], options: dict[str, Any]) -> None:
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Other nodes do not have this file.
    # A resumed run may change how long and where it trains, but not what it learns.
    free = ("checkpoint", "output", "epochs", "workers", "stream", "gpu")
    fixed = {key: value for key, value in click.get_current_context().params.items() if key not in free}
    storage, name = launch.claim(options["output"], {"policy": pre.policy.fingerprint, **fixed})
    result = PolicyTorchTrainer(
        loop,
        preprocessor=pre,
        datasets=datasets,
        stream=options["stream"],
        train_loop_config={"problem": problem, **options},
        dataset_config=train.DataConfig(datasets_to_split=["train"]),
        scaling_config=train.ScalingConfig(num_workers=options["workers"], use_gpu=options["gpu"]),
        run_config=train.RunConfig(name, storage, failure_config=train.FailureConfig(max_failures=3)),
    ).fit()
    ray.shutdown()  # So that no worker's line follows the result.
    click.echo(summary(result.metrics))
    click.echo(result.checkpoint.path)


class Command(launch.Command):
    """A command with the loop's options."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += [
            click.Option(["--output"], help="A folder or URI; the same job in it is resumed.", required=True),
            click.Option(["--epochs"], default=5, type=click.IntRange(1)),
            click.Option(["--workers"], default=2),
            click.Option(["--hidden"], default=32, help="The width of the two hidden layers."),
            click.Option(["--batch-size"], default=256),
            click.Option(["--lr"], default=3e-3),
            click.Option(["--seed"], default=0),
            click.Option(["--stream"], is_flag=True, help="Apply the policy in each epoch."),
            click.Option(["--gpu"], is_flag=True),
        ]
