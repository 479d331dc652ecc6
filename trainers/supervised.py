"""Train a model that predicts a label from a policy's outputs.

    python trainers/supervised.py CHECKPOINT --train train/ --valid valid/ --label reward --output runs/model

The logs are Parquet, CSV or JSON Lines: a file, a folder, a glob or a URI. score.py applies the model to new ones.
"""

from typing import Any

import click
import ddp
import numpy as np
import pyarrow as pa
import torch

from rl_preproc import InputError, PolicyPreprocessor


def column_names(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> str | list[str]:
    names = [name.strip() for text in texts for name in text.split(",")]
    return names[0] if len(names) == 1 else names


def check_labels(table: pa.Table, label: str, classes: int | None) -> None:
    if label not in table.column_names:
        raise InputError(f"the logs have no column {label!r}; they have {table.column_names[:40]}. Change --label.")
    kind = table[label].type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise InputError(f"column {label!r} has the type {kind}; expected numbers. Convert it, or change --label.")
    values = table[label].cast(pa.float64(), safe=False).to_numpy()
    fit = np.isin(values, range(classes)) if classes else np.isfinite(values)
    if not fit.all():
        expected = f"whole numbers from 0 to {classes - 1}" if classes else "finite numbers"
        raise InputError(f"column {label!r} has {values[~fit][0]:g}; expected {expected}. Mend or drop such rows.")


@click.command(cls=ddp.Command, help=__doc__)
@click.argument("checkpoint")
@click.option("--train", required=True, help="Logs with observations and labels.")
@click.option("--valid", required=True, help="Held-out logs.")
@click.option("--label", required=True, help="The column to predict.")
@click.option("--classes", type=click.IntRange(2), help="Classify labels 0 to N-1.  [default: regress]")
@click.option("--features", default="embedding", help="The policy's outputs to learn from, with commas.")
@click.option(
    "--obs",
    "--obs-column",
    "obs_column",
    default=["obs"],
    multiple=True,
    callback=column_names,
    metavar="COL[,COL...]",
    help="The observation's column, or its scalar columns in order.",
)
@click.option("--episode-column", "--episode", help="Episode ids, for a policy with memory.")
@click.option("--step-column", "--step", help="0, 1, 2, ... within each episode.")
@click.option("--action-column", "--action", help="The logged action, as the env received it.")
@click.option("--reward-column", "--reward", help="The reward that followed it.")
def main(
    checkpoint: str, train: str, valid: str, label: str, classes: int | None, features: str, **options: Any
) -> None:
    columns = {key: value for key, value in options.items() if key.endswith("_column")}
    pre = PolicyPreprocessor(checkpoint, outputs=features.split(","), **columns)
    names = pre.get_output_columns()
    empty = pre.transform_batch({name: [] for name in pre.get_input_columns()})
    if nested := [name for name in names if isinstance(empty[name], dict)]:
        raise click.BadParameter(f"{nested[0]} has several parts; edit `inputs` to use them", param_hint="--features")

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
    problem = ddp.Problem([*names, label], inputs, widths, score, check=lambda rows: check_labels(rows, label, classes))
    ddp.report(ddp.fit(problem, pre, {"train": train, "valid": valid}, options))


if __name__ == "__main__":
    main()
