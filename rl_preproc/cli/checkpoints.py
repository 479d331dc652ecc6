"""The commands that read checkpoints: inspect, best and export."""

from __future__ import annotations

import json
from typing import Any

import click

from rl_preproc.cli import options
from rl_preproc.defaults import METRIC


@click.command()
@click.argument("checkpoint")
@options.as_json
@options.loading
def inspect(checkpoint: str, as_json: bool, **loading: Any) -> None:
    """Say what a checkpoint holds and needs. Runs none of its code without --trust-code."""
    from rl_preproc.policy.inspection import inspect_checkpoint
    from rl_preproc.policy.loading import LoadOptions

    found = inspect_checkpoint(checkpoint, LoadOptions.of(loading))
    if as_json:
        click.echo(json.dumps(found, indent=1, default=str))
    else:
        general = {key: value for key, value in found.items() if key not in ("modules", "refused")}
        for block in (general, *found["modules"]):
            _print_block(block)
    if found["refused"]:
        raise click.ClickException(_printable(found["refused"]))


def _print_block(block: dict[str, object]) -> None:
    for key, value in block.items():
        if value is not None:
            click.echo(f"{key.replace('_', ' '):18} {_printable(_as_text(value))}")
    click.echo()


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return str(value)


def _printable(text: str) -> str:
    """Names come from other people's files, and must not steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


@click.command()
@click.argument("run")
@click.option("--metric", default=METRIC, show_default=True, help="A logged key.")
@click.option("--mode", type=click.Choice(["max", "min"]), default="max", show_default=True)
@click.option("--all", "every", is_flag=True, help="List every checkpoint, best first.")
@click.option("--plot", metavar="FILE", help="Draw the learning curves.")
@options.as_json
def best(run: str, metric: str, mode: str, every: bool, plot: str | None, as_json: bool) -> None:
    """Print the path of a Tune run's best checkpoint."""
    from rl_preproc.checkpoints.ranking import rank_checkpoints

    ranked = rank_checkpoints(run, metric, mode)
    if plot:
        from rl_preproc.evaluation.pictures import plot_learning_curves

        plot_learning_curves(run, plot, metric, mode)
    if as_json:
        keys = ("path", "score", "trial", "iteration", "metric")
        records = [{key: getattr(one, key) for key in keys} for one in ranked]
        click.echo(json.dumps(records if every else records[0], indent=1))
    elif every:
        for one in ranked:
            click.echo(f"{one.score:12.6g}  iteration {one.iteration:<6} {one.path}")
    else:
        click.echo(f"{metric} is {ranked[0].score:g} at iteration {ranked[0].iteration} of {ranked[0].trial}", err=True)
        click.echo(ranked[0].path)


@click.command()
@click.argument("checkpoint")
@click.argument("output", metavar="OUTPUT.onnx")
@options.outputs
@options.loading
def export(checkpoint: str, output: str, outputs: list[str], **loading: Any) -> None:
    """Write one checked ONNX file, from raw observation to env action."""
    import onnx

    from rl_preproc.policy.policy import Policy
    from rl_preproc.storage import Location

    graph = onnx.load_from_string(Policy.from_checkpoint(checkpoint, **loading).export(output, outputs)).graph
    click.echo(f"Wrote {Location.of(output)}")
    click.echo("Inputs:  " + ", ".join(value.name for value in graph.input))
    click.echo("Outputs: " + ", ".join(value.name for value in graph.output))
