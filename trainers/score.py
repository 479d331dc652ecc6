"""Score new logs with a trained model, and write Parquet with each row's columns and its prediction.

    python trainers/score.py CHECKPOINT LOGS OUTPUT

CHECKPOINT is the folder that supervised.py or distill.py printed last. LOGS is a file, folder, glob or URI.
A classifier's prediction is a class, and its probabilities lie beside it. The rows come in any order.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import ddp
import launch
import numpy as np
import pyarrow as pa
import pyarrow.dataset
import torch
from gymnasium.spaces import Discrete
from ray import train

from rl_preproc import InputError, PolicyPreprocessor, start_ray

UNFINISHED = "UNFINISHED.parquet"  # It is no Parquet, so readers fail on a result that was cut short.


@dataclasses.dataclass
class Model:
    network: torch.nn.Module
    inputs: list[str]
    classifies: bool

    def predict(self, table: pa.Table, name: str) -> dict[str, pa.Array]:
        """The new columns. They are null where the policy's outputs are."""
        features = torch.from_numpy(np.hstack([as_matrix(table[column]) for column in self.inputs]))
        bad = features.isnan().any(1).numpy()
        with torch.no_grad():
            result = self.network(features)
        if self.classifies:
            return {name: as_column(result.argmax(1), bad), f"{name}_probs": as_column(result.softmax(1), bad)}
        return {name: as_column(result.squeeze(1), bad)}


def as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    values = column.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_nested(values.type):
        values = values.flatten()
    return values.to_numpy(zero_copy_only=False).astype(np.float32).reshape(len(column), -1)


def as_column(values: torch.Tensor, bad: np.ndarray) -> pa.Array:
    if values.ndim == 1:
        return pa.array(values.numpy(), mask=bad)
    offsets = np.arange(len(values) + 1) * values.shape[1]
    return pa.LargeListArray.from_arrays(offsets, values.numpy().ravel(), mask=pa.array(bad))


def load(checkpoint: str) -> tuple[PolicyPreprocessor, Model]:
    with train.Checkpoint(launch.absolute(checkpoint)).as_directory() as folder:
        if not Path(folder, "model.pt").is_file():
            raise InputError(f"{checkpoint} has no model.pt. Pass the checkpoint_... folder that training printed.")
        saved = torch.load(Path(folder, "model.pt"), map_location="cpu", weights_only=True)
        if saved.get("format_version") != ddp.FORMAT_VERSION:
            raise InputError(f"the model.pt in {checkpoint} is another program's, or a later one's. Edit `load`.")
        pre = PolicyPreprocessor.load(folder)
    network = ddp.mlp(saved["widths"])
    network.load_state_dict(saved["model"])

    # The first layer's width tells which program trained the model.
    empty = pre.transform_batch({name: [] for name in pre.get_input_columns()})
    widths = {name: math.prod(empty[name].shape[1:]) for name in pre.get_output_columns()}
    if sum(widths.values()) == saved["widths"][0]:
        return pre, Model(network, list(widths), classifies=saved["widths"][-1] > 1)
    if widths.get("policy_processed_obs") == saved["widths"][0]:
        return pre, Model(network, ["policy_processed_obs"], isinstance(pre.policy.action_space, Discrete))
    raise InputError(f"the model takes {saved['widths'][0]} numbers, but the policy gives {widths}. Edit `load`.")


@contextmanager
def new_folder(output: str) -> Iterator[None]:
    """Ray would add its files to earlier ones, and leave a part of them after a failure."""
    files, root = launch.filesystem(output)
    if files.get_file_info(root).is_file or launch.listing(files, root):
        raise click.UsageError(f"{output} is not an empty folder. Delete it, or choose another OUTPUT.")
    files.create_dir(root)
    with files.open_output_stream(f"{root}/{UNFINISHED}") as stream:
        stream.write(b"Scoring has not finished. If it was stopped, delete this folder and score again.\n")
    try:
        yield
    except Exception:
        files.delete_dir_contents(root)
        raise
    files.delete_file(f"{root}/{UNFINISHED}")


@click.command(cls=launch.Command, help=__doc__)
@click.argument("checkpoint")
@click.argument("logs")
@click.argument("output")
@click.option("--column", default="prediction", help="The new column's name.")
@click.option("--on-bad-rows", type=click.Choice(["error", "null"]), default="error", help="Stop, or predict null.")
def main(checkpoint: str, logs: str, output: str, column: str, on_bad_rows: str) -> None:
    trained, model = load(checkpoint)
    options = dataclasses.replace(trained.options, on_bad_rows=on_bad_rows)
    pre = PolicyPreprocessor(trained.policy, **dataclasses.asdict(options))
    policy_columns = pre.get_output_columns()

    def add_predictions(table: pa.Table) -> pa.Table:
        result = table.drop_columns(policy_columns)
        for name, values in model.predict(table, column).items():
            if name in result.column_names:
                raise InputError(f"the logs already have a column {name!r}. Choose another --column.")
            result = result.append_column(name, values)
        return result

    with new_folder(output):
        start_ray()
        scored = pre.read(logs).map_batches(add_predictions, batch_size=None, batch_format="pyarrow")
        scored.write_parquet(launch.absolute(output))
    files, root = launch.filesystem(output)
    click.echo(f"Wrote {pyarrow.dataset.dataset(root, filesystem=files).count_rows():,} rows to {output}.")


if __name__ == "__main__":
    main()
