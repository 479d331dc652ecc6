from __future__ import annotations

import contextlib
import sys
from typing import Any

import click

from rl_preproc.cli import options


@click.command()
@click.argument("checkpoint")
@click.option("--env", metavar="ID", help="A gymnasium id, or package:ID.  [default: the checkpoint's]")
@click.option("--episodes", type=click.IntRange(1), default=5, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Episode i starts from seed + i.")
@click.option("--max-steps", type=click.IntRange(1), default=1000, show_default=True, help="Cut episodes here.")
@options.as_json
@options.device
@options.loading
def verify(checkpoint: str, as_json: bool, **arguments: Any) -> None:
    """Compare with RLlib's own runner. Exits 1 on a mismatch; needs --trust-code."""
    options.keep_ray_local()
    import rl_preproc

    with contextlib.redirect_stdout(sys.stderr):  # What an env prints is no part of the report.
        report = rl_preproc.verify(checkpoint, **arguments)
    click.echo(report.to_json() if as_json else str(report))
    if not report.ok:
        sys.exit(1)
