from __future__ import annotations

from typing import Any

import click

from rl_preproc.cli import options
from rl_preproc.defaults import RESOURCE_TIMEOUT_S

_MOST_NAMES = 30


def _column(name: str, text: str) -> Any:
    return click.option(f"--{name}-column", f"--{name}", f"{name}_column", metavar="COL", help=text)


@click.command()
@click.argument("checkpoint")
@click.argument("input")
@click.argument("output")
@click.option(
    "--obs",
    "--obs-column",
    "obs_column",
    default=["obs"],
    multiple=True,
    callback=options.split,
    metavar="COL[,COL...]",
    show_default=True,
    help="The observation's column, or its scalar columns in order.",
)
@options.outputs
@click.option("--overwrite", is_flag=True, help="Replace a different job's result, once the new one is whole.")
@click.option("--prefix", default="policy_", show_default=True, help="What new columns' names start with.")
@click.option("--split-vectors", is_flag=True, help="A column for each number: policy_embedding_0, ...")
@_column("episode", "Episode ids, for a policy with memory.")
@_column("step", "0, 1, 2, ... within each episode.")
@_column("action", "The logged action, as the env received it.")
@_column("reward", "The reward that followed it.")
@_column("agent", "Agent ids, which route rows to their policies.")
@click.option("--seed", type=int, default=0, show_default=True, help="Fixes sampled_action.")
@click.option("--raw-actions", is_flag=True, help="The logged actions were not yet unsquashed.")
@click.option("--on-bad-rows", type=click.Choice(["error", "null"]), default="error", show_default=True)
@click.option("--format", type=click.Choice(["parquet", "csv", "jsonl"]), help="[default: by file ending]")
@click.option("--encoding", default="utf-8", show_default=True, help="Of CSV and JSON Lines.")
@click.option("--delimiter", help="Of CSV.  [default: from the header]")
@click.option("--decimal", type=click.Choice([".", ","]), help="Of CSV.  [default: from the numbers]")
@click.option(
    "--quoting",
    type=click.Choice(["none", "strict"]),
    help="Of CSV: quotes are ordinary characters, or each pair is meant.  [default: refuse stray ones]",
)
@click.option("--recording/--no-recording", default=None, help="RLlib wrote the input.  [default: from the columns]")
@click.option("--raw-recording", is_flag=True, help="The RLlib recording was made without a filter.")
@click.option("--engine", type=click.Choice(["ray", "threads"]), help="[default: ray if a cluster is named]")
@click.option(
    "--resource-timeout", default=RESOURCE_TIMEOUT_S, type=float, show_default=True, help="Seconds to wait for room."
)
@click.option("--address", help="A Ray cluster.  [default: RAY_ADDRESS, or a local Ray]")
@options.device
@click.option(
    "--num-gpus", type=click.FloatRange(0, 1, min_open=True), help="A Ray worker's share, with --device cuda."
)
@options.loading
def features(checkpoint: str, input: str, output: str, obs_column: list[str], **settings: Any) -> None:
    """Apply a policy to Parquet, CSV, JSON Lines or RLlib recordings, and write a Parquet folder."""
    options.keep_ray_local(settings["address"])
    from rl_preproc.features.job import generate_features

    obs = obs_column[0] if len(obs_column) == 1 else obs_column
    result = generate_features(checkpoint, input, output, obs_column=obs, **settings)
    if result.new_rows or not result.rows:
        rate = result.new_rows / result.seconds
        click.echo(
            f"Wrote {result.rows:,} rows to {result.path} in {result.seconds:.1f} s ({rate:,.0f} rows a second)."
        )
    else:
        click.echo(f"{result.path} is already finished, with {result.rows:,} rows.")
    if 0 < result.new_rows < result.rows:
        click.echo(f"An earlier run had done {result.rows - result.new_rows:,} of them.")
    if result.bad_rows:
        click.echo(f"{result.bad_rows:,} bad rows have null outputs.")
    click.echo(f"Columns: {_shortened(result.columns)}")


def _shortened(names: list[str]) -> str:
    if len(names) <= _MOST_NAMES + 1:
        return str(names)
    return f"[{', '.join(map(repr, names[:_MOST_NAMES]))}, ..., {names[-1]!r}], {len(names):,} in all"
