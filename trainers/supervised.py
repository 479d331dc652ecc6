"""Train a model that predicts a label from a policy's outputs.

python trainers/supervised.py CHECKPOINT --train train/ --valid valid/ --label reward --output runs/model
"""

from typing import Any

import click
import ddp
import launch
import numpy as np
import pyarrow as pa
import ray
import torch

from rl_preproc import InputError, PolicyPreprocessor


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
    names = pre.get_output_columns()
    empty = pre.transform_batch({name: [] for name in pre.get_input_columns()})
    if nested := [name for name in names if isinstance(empty[name], dict)]:
        raise click.BadParameter(f"{nested[0]} has several parts; edit `inputs` to use them", param_hint="--features")

    def check_labels(table: pa.Table) -> pa.Table:
        values = table[label].to_numpy()
        fit = np.isin(values, range(classes)) if classes else np.isfinite(values)
        if not fit.all():
            expected = f"whole numbers from 0 to {classes - 1}" if classes else "finite numbers"
            raise InputError(f"column {label!r} has {values[~fit][0]}; expected {expected}. Mend or drop such rows.")
        return table

    def data(path: str) -> ray.data.Dataset:
        ds = ray.data.read_parquet(launch.absolute(path))
        types = dict(zip(ds.schema().names, ds.schema().types))
        if label not in types:
            raise click.BadParameter(f"{path} has only the columns {list(types)}", param_hint="--label")
        if not any(is_a(types[label]) for is_a in (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)):
            raise click.BadParameter(f"{path} stores it as {types[label]}; expected numbers", param_hint="--label")
        return ds.map_batches(check_labels, batch_size=None, batch_format="pyarrow")

    launch.connect()
    datasets = {"train": data(train), "valid": data(valid)}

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
