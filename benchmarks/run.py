"""The product beside the usual way and the best by hand, as a Markdown table and a chart."""

import os

os.environ.update(OMP_NUM_THREADS="1", RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")

import logging
import re
import shutil
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import click
import measure
import numpy as np
import pyarrow.parquet as pq
import tables
import warm
from matplotlib.figure import Figure

HERE = Path(__file__).parent
MILLION = 10**6
# The name, the checkpoint, the rows, the rival's program and the product's, and the target ratio.
COLD = [
    ("read, 1,000 rows", "default", 1000, "transform_hand", "read_product", 1),
    ("transform, 1,000 rows", "default", 1000, "transform_hand", "transform_product", 1),
    ("features command, 1,000 rows", "default", 1000, "transform_hand", "command", 1),
    ("read, 16M rows", "default", 16 * MILLION, "transform_hand", "read_product", 2),
    ("transform, 16M rows", "default", 16 * MILLION, "transform_hand", "transform_product", None),
    ("features command, 16M rows", "default", 16 * MILLION, "transform_hand", "command", 2),
    ("no policy: Ray Data's copy of 16M rows", "default", 16 * MILLION, "transform_hand", "transform_copy", None),
    ("read, LSTM, 2M shuffled rows", "lstm", 2 * MILLION, "episodes_hand", "episodes_read", 3),
    ("transform, LSTM, 2M shuffled rows", "lstm", 2 * MILLION, "episodes_hand", "episodes_product", None),
    ("features command, LSTM, 2M shuffled rows", "lstm", 2 * MILLION, "episodes_hand", "command", 3),
    ("trainer, 5 shuffled epochs of 2M rows", "default", 2 * MILLION, "train_materialized", "train_product", 1.5),
]


def run_program(work, done, name, checkpoint, rows):
    if (name, checkpoint, rows) not in done:
        recurrent, output = checkpoint == "lstm", work / "output"
        source = (
            tables.episode_files(work / f"episodes{rows}", rows)
            if recurrent
            else tables.plain_files(work / f"rows{rows}", rows)
        )
        start = [measure.COMMAND, "features"] if name == "command" else [sys.executable, HERE / "programs.py", name]
        flags = ["--episode", "episode_id", "--step", "t"] if recurrent and name == "command" else []
        found = measure.program("env", "-u", "OMP_NUM_THREADS", *start, work / checkpoint, source, output, *flags)
        if output.is_file():
            result = np.array([float(output.read_text())])
            output.unlink()
        else:
            copied = name == "transform_copy"
            result = (
                None if copied else pq.read_table(output, columns=["id", "policy_action"]).sort_by("id")[1].to_numpy()
            )
            shutil.rmtree(output)
        done[name, checkpoint, rows] = found._replace(result=result)
    return done[name, checkpoint, rows]


def fastest(setups):
    return min(map(measure.call, setups if isinstance(setups, list) else [setups]), key=lambda found: found.seconds)


def print_row(name, found, target):
    def duration(way):
        if way not in found:
            return ""
        seconds = found[way].seconds
        unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
        return f"{seconds * scale:.3g} {unit}"

    hand, product = found["hand"], found["product"]
    ratio = hand.seconds / product.seconds
    # Two logits can lie so close that rounding picks either, so the share of rows is shown.
    same = "" if product.result is None else f"{np.isclose(product.result, hand.result, 1e-4, 1e-4).mean():.3%}"
    goal = f"{target}x{'' if ratio >= target else ', missed'}" if target else ""
    memory = f"{hand.megabytes:.0f} / {product.megabytes:.0f}"
    cells = [name, *map(duration, ("usual", "hand", "product")), f"{ratio:.2f}x", goal, memory, same]
    print("|", " | ".join(cells), "|", flush=True)
    return name, ratio, target


def draw(rows, file):
    rows = [row for row in rows[::-1] if row[2]]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names, ratios, targets = zip(*rows)
    axes.barh(names, ratios, color=["#4878a8" if r >= t else "#d9903d" for r, t in zip(ratios, targets)])
    axes.plot(targets, names, "k|", markersize=13, label="target")
    for name, ratio, target in rows:
        axes.annotate(f"{ratio:.1f}x", (max(ratio, target), name), (5, -3), textcoords="offset points")
    axes.set(xscale="log", xlabel="speed against the best by hand", xlim=(0.5, 2 * max(ratios)))
    axes.set_xticks([1, 2, 5, 10, 25], ["1x", "2x", "5x", "10x", "25x"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(file, dpi=100)


@click.command(help=__doc__)
@click.option("--only", default="", help="A regular expression that picks rows by name.")
@click.option("--work", type=Path, help="Where checkpoints and tables are kept between runs.")
@click.option("--chart", help="A PNG file to draw.")
def main(only, work, chart):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        work, rows, notes = (work or Path(scratch)).resolve(), [], []
        measure.program(sys.executable, HERE / "policies.py", work)
        print("| Work | Usual way | Best by hand | Product | Ratio | Target | Peak MB, hand / product | Rows equal |")
        print("|---|---|---|---|---|---|---|---|")
        for name, checkpoint, scenario, target in warm.SCENARIOS:
            if re.search(only, name):
                count, ways = scenario(str(work / checkpoint))
                found = {way: fastest(setups) for way, setups in ways.items()}
                rows.append(print_row(name, found, target))
                if name == "predict, 1M rows":
                    operations, setups = warm.matrix_product()
                    peak = operations / fastest(setups).seconds
                    reached = 2 * (4 * 256 + 256 * 256 + 256 * 2) * count / found["product"].seconds
                    notes.append(
                        f"predict reaches {reached / 1e9:.0f} GFLOP/s, {reached / peak:.0%} of the core's best sgemm."
                    )
        run = partial(run_program, work, {})
        for name, checkpoint, count, hand, product, target in COLD:
            if re.search(only, name):
                found = {"hand": run(hand, checkpoint, count), "product": run(product, checkpoint, count)}
                rows.append(print_row(name, found, target))
        print("", *notes, sep="\n")
    if chart:
        draw(rows, chart)


if __name__ == "__main__":
    main()
