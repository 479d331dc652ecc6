"""Train a model that predicts a label from a policy's outputs.

python trainers/supervised.py CHECKPOINT --train train/ --valid valid/ --label reward --output runs/model
"""

from typing import Any

import click
import ddp
import numpy as np
import ray
import torch

from rl_preproc import PolicyPreprocessor


@click.command(cls=ddp.Command, help=__doc__)
@click.argument("checkpoint")
@click.option("--train", required=True, help="Parquet with observations and labels.")
@click.option("--valid", required=True, help="Held-out Parquet.")
@click.option("--label", required=True, help="The column to predict.")
@click.option("--classes", type=click.IntRange(2), help="Classify labels 0 to N-1.  [default: regress]")
@click.option("--features", default="embedding", help="The policy's outputs to learn from, with commas.")
@click.option("--obs-column", default="obs")
@click.option("--episode-column")
@click.option("--step-column")
@click.option("--action-column")
@click.option("--reward-column")
def main(
    checkpoint: str, train: str, valid: str, label: str, classes: int | None, features: str, **options: Any
) -> None:
    columns = {key: value for key, value in options.items() if key.endswith("_column")}
    pre = PolicyPreprocessor(checkpoint, outputs=features.split(","), **columns)
    datasets = {name: ray.data.read_parquet(ddp.absolute(path)) for name, path in (("train", train), ("valid", valid))}
    if label not in datasets["train"].columns():
        raise click.BadParameter(f"the data has only {datasets['train'].columns()}", param_hint="--label")
    names = pre.get_output_columns()
    empty = pre.transform_batch({name: np.zeros(0) for name in pre.get_input_columns()})

    def inputs(batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return torch.cat([batch[name].reshape(len(batch[name]), -1).float() for name in names], 1)

    def score(predicted: torch.Tensor, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if classes:
            loss = torch.nn.functional.cross_entropy(predicted, batch[label].long(), reduction="none")
            return {"loss": loss, "accuracy": predicted.argmax(1) == batch[label]}
        error = predicted[:, 0] - batch[label].float()
        return {"loss": error.square(), "absolute_error": error.abs()}

    width = sum(int(np.prod(empty[name].shape[1:])) for name in names)
    widths = [width, *[options["hidden"]] * 2, classes or 1]
    ddp.fit(ddp.Problem([*names, label], inputs, widths, score), pre, datasets, options)


if __name__ == "__main__":
    main()
