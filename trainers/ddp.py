"""The data-parallel loop and the options that distill.py and supervised.py share. Copy it along with them."""

import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import click
import launch
import pyarrow as pa
import ray
import ray.train.torch
import torch
from ray import train
from ray.data.preprocessors import Chain

from rl_preproc import PolicyPreprocessor, PolicyTorchTrainer, get_loader, get_preprocessor, start_ray

FORMAT_VERSION = 1

Batch = dict[str, Any]  # Tensors, and NumPy arrays for text and times.


@dataclass
class Problem:
    """What to learn.

    Attributes:
        columns: Those that a batch needs.
        inputs: Makes the network's input from a batch.
        widths: Of the network's layers, from input to output.
        score: Gives each metric a value for each row. "loss" is the one minimised.
        store: Adds files to each epoch's checkpoint, given the network and the folder.
        check: Sees each block of rows before it is trained on, and raises for rows that are unfit.
    """

    columns: list[str]
    inputs: Callable[[Batch], torch.Tensor]
    widths: list[int]
    score: Callable[[torch.Tensor, Batch], dict[str, torch.Tensor]]
    store: Callable[[torch.nn.Module, Path], None] | None = None
    check: Callable[[pa.Table], None] | None = None


class Checked(ray.data.Preprocessor):
    """Runs a problem's `check` in the same pass as the policy."""

    _is_fittable = False

    def __init__(self, check: Callable[[pa.Table], None]) -> None:
        super().__init__()
        self.check = check

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        self.check(table)
        return table


def mlp(widths: list[int]) -> torch.nn.Module:
    layers = [layer for a, b in pairwise(widths) for layer in (torch.nn.Linear(a, b), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers[:-1])


def summary(metrics: dict[str, float]) -> str:
    return ", ".join(
        f"{key} {value:.5g}" if isinstance(value, float) else f"{key} {value}" for key, value in metrics.items()
    )


def validate(problem: Problem, network: torch.nn.Module, batches: Iterable[Batch]) -> dict[str, float]:
    """Each metric's mean over the rows of all workers."""
    network.eval()
    sums = defaultdict[str, float](float)
    with torch.no_grad():
        for batch in batches:
            scores = problem.score(network(problem.inputs(batch)), batch)
            sums["rows"] += len(scores["loss"])
            for name, values in scores.items():
                sums[name] += values.sum().item()
    totals = torch.tensor(list(sums.values()), dtype=torch.float64, device=ray.train.torch.get_device())
    torch.distributed.all_reduce(totals)
    sums.update(zip(list(sums), totals.tolist()))
    rows = int(sums.pop("rows"))
    return {"valid_rows": rows, **{f"valid_{name}": total / rows for name, total in sums.items()}}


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

    training = get_loader("train", config["batch_size"], shuffle=True, columns=problem.columns, seed=config["seed"])
    validation = get_loader("valid", config["batch_size"], columns=problem.columns)
    for epoch in range(done + 1, config["epochs"] + 1):
        model.train()
        training.set_epoch(epoch)  # So that a resumed run goes on with the same orders.
        for batch in training:
            optimizer.zero_grad()
            problem.score(model(problem.inputs(batch)), batch)["loss"].mean().backward()
            optimizer.step()

        metrics = {"epoch": epoch, **validate(problem, network, validation)}
        if not math.isfinite(metrics["valid_loss"]):
            raise FloatingPointError(f"the loss is {metrics['valid_loss']} in epoch {epoch}. Lower --lr.")
        if train.get_context().get_world_rank() > 0:
            train.report(metrics)
            continue
        click.echo(summary(metrics), err=True)
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": network.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
            torch.save({"format_version": FORMAT_VERSION, "widths": problem.widths, **state}, Path(folder, "model.pt"))
            get_preprocessor().preprocessors[0].save(folder)  # New logs have no labels to check.
            if problem.store:
                problem.store(network, Path(folder))
            train.report(metrics, checkpoint=train.Checkpoint.from_directory(folder))


def fit(problem: Problem, pre: PolicyPreprocessor, datasets: dict[str, Any], options: dict[str, Any]) -> train.Result:
    """Train on the datasets "train" and "valid", each a Dataset or paths. A run in the same output is resumed."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Other nodes do not have this file.
    # A resumed run may change how long and where it trains, but not what it learns.
    free = ("checkpoint", "output", "epochs", "workers", "stream", "gpu")
    fixed = {key: value for key, value in click.get_current_context().params.items() if key not in free}
    storage, name = launch.claim(options["output"], {"policy": pre.policy.fingerprint, **fixed})
    checks = [Checked(problem.check)] if problem.check else []
    start_ray()
    return PolicyTorchTrainer(
        loop,
        preprocessor=Chain(pre, *checks),
        datasets=datasets,
        stream=options["stream"],
        train_loop_config={"problem": problem, **options},
        scaling_config=train.ScalingConfig(num_workers=options["workers"], use_gpu=options["gpu"]),
        run_config=train.RunConfig(name, storage, failure_config=train.FailureConfig(max_failures=3)),
    ).fit()


def report(result: train.Result) -> None:
    """Print a program's last two lines: the metrics, and the checkpoint's folder."""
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
