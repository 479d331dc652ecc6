"""Shuffled batches of 256 in a Train worker: `get_loader` beside Ray's iterator with a shuffle buffer."""

import os

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click
import measure
import numpy as np
import ray.data
import tables
from ray import train

from rl_preproc import PolicyPreprocessor, PolicyTorchTrainer, get_loader, start_ray

# The rows, and the shape and type of a further column.
KINDS = {
    "narrow rows": (2_000_000, (), np.int64),
    "256-wide embeddings": (400_000, (256,), np.float32),
    "84x84x4 images": (20_000, (84, 84, 4), np.uint8),
}


def dataset(rows, shape, dtype):
    def block(_):
        return {"obs": tables.observations(rows // 8), "load": np.ones((rows // 8, *shape), dtype)}

    return ray.data.range(8, override_num_blocks=8).map_batches(block, batch_size=1)


def rate(epoch):
    began = time.perf_counter()
    return sum(len(batch["load"]) for batch in epoch()) / (time.perf_counter() - began)


def loop(config):
    lines = ["| Rows a second | Ray's iterator | Loader, first epoch | Later epochs | Ratio |", "|---|---|---|---|---|"]
    for name, (rows, *_) in KINDS.items():
        shuffled = partial(train.get_dataset_shard(name).iter_torch_batches, batch_size=256)
        theirs = max(rate(partial(shuffled, local_shuffle_buffer_size=size)) for size in (rows // 40, rows // 8) * 2)
        first, *later = (rate(partial(get_loader, name, 256, shuffle=True)) for _ in range(3))
        lines.append(f"| {name} | {theirs:,.0f} | {first:,.0f} | {max(later):,.0f} | {max(later) / theirs:.1f}x |")
    config["file"].write_text("\n".join(lines))


@click.command(help=__doc__)
@click.option("--work", type=Path, help="Where checkpoints are kept between runs.")
def main(work):
    with tempfile.TemporaryDirectory() as scratch:
        work, file = (work or Path(scratch)).resolve(), Path(scratch, "table.md")
        measure.program(sys.executable, Path(__file__).with_name("policies.py"), work)
        start_ray(address="local", num_cpus=2, include_dashboard=False)
        PolicyTorchTrainer(
            loop,
            train_loop_config={"file": file},
            preprocessor=PolicyPreprocessor(work / "default"),
            datasets={name: dataset(*kind) for name, kind in KINDS.items()},
            run_config=train.RunConfig(storage_path=scratch),
        ).fit()
        print(file.read_text())


if __name__ == "__main__":
    main()
