"""How time and memory grow with rows, row groups and columns, and what the policy adds to a running Ray's copy."""

import os

os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import logging
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import click
import measure
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import tables

from rl_preproc import Policy, PolicyPreprocessor, generate_features

HERE = Path(__file__).parent
RECURRENT = ["--episode", "episode_id", "--step", "t"]


def seconds(work, output):
    began = time.perf_counter()
    work()
    took = time.perf_counter() - began
    shutil.rmtree(output)
    return took


def rows(work):
    print("| Job | features | read |\n|---|---|---|")
    for name, policy, source in [
        ("2M rows", "default", tables.plain_files(work / "rows2000000", 2 * 10**6)),
        ("20M rows", "default", tables.plain_files(work / "rows20000000", 20 * 10**6)),
        ("LSTM, 1M shuffled rows", "lstm", tables.episode_files(work / "episodes1000000", 10**6)),
        ("LSTM, 10M shuffled rows", "lstm", tables.episode_files(work / "episodes10000000", 10**7)),
        ("2M rows with a repeated 2 kB text", "default", with_repeated_text(work / "repeated.parquet")),
    ]:
        paths, recurrent, cells = (work / policy, source, work / "grown"), policy == "lstm", []
        for command in (
            [measure.COMMAND, "features", *paths, *(RECURRENT if recurrent else [])],
            [sys.executable, HERE / "programs.py", "episodes_read" if recurrent else "read_product", *paths],
        ):
            found = measure.program(*command)
            shutil.rmtree(work / "grown")
            cells.append(f"{found.seconds:.1f} s, {found.megabytes:.0f} MB")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def with_repeated_text(file, count=2 * 10**6):
    note = pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * 2000])
    table = pa.table({"obs": tables.lists(tables.observations(count)), "note": note})
    pq.write_table(table, file, store_schema=False)  # So that the text is read back as plain text.
    return file


def shapes(work):
    policy, file, output = Policy.from_checkpoint(work / "default"), work / "shape.parquet", work / "grown"
    policy.program("action")
    print("| File | features | pyarrow's read |\n|---|---|---|")
    narrow = pa.table({"obs": tables.lists(tables.observations(400_000))})
    cases = [(f"{n:,} row groups of 25 rows", narrow[: 25 * n], 25) for n in (1000, 4000, 16_000)]
    for count in (500, 2000, 8000):
        others = {f"c{i}": np.full(1000, float(i)) for i in range(count)}
        cases.append((f"{count:,} columns of 1,000 rows", pa.table({"obs": narrow["obs"][:1000], **others}), None))
    for name, table, group in cases:
        pq.write_table(table, file, row_group_size=group)
        ours = seconds(lambda: generate_features(policy, file, output, engine="threads"), output)
        theirs = seconds(lambda: (pq.read_table(file), output.mkdir()), output)
        print(f"| {name} | {ours:.2f} s | {theirs:.2f} s |", flush=True)


def running_ray(work):
    source, output = tables.plain_files(work / "rows16000000", 16 * 10**6), work / "grown"
    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    pre = PolicyPreprocessor(work / "default")
    reads = {"Ray's copy": ray.data.read_parquet, "read": pre.read}
    times = {name: [] for name in reads}
    for _ in range(3):
        for name, read in reads.items():
            times[name].append(seconds(lambda read=read: read(source).write_parquet(output), output))
    copy, ours = map(statistics.median, times.values())
    print(f"16M rows on a running Ray, median of 3: read {ours:.1f} s, Ray's copy {copy:.1f} s, {ours / copy:.2f}x.")
    ray.shutdown()


@click.command(help=__doc__)
@click.option("--only", type=click.Choice(["rows", "shapes", "running_ray"]))
@click.option("--work", type=Path, help="Where checkpoints and tables are kept between runs.")
def main(only, work):
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        work = (work or Path(scratch)).resolve()
        measure.program(sys.executable, HERE / "policies.py", work)
        for part in (rows, shapes, running_ray):
            if only in (None, part.__name__):
                part(work)
                print()


if __name__ == "__main__":
    main()
