"""The `rl-preproc` command. Each command imports what it needs when it runs, which keeps `--help` quick."""

from __future__ import annotations

import os
import signal
import sys
from typing import Any

import click

from rl_preproc.cli.checkpoints import best, export, inspect
from rl_preproc.cli.evaluate import evaluate
from rl_preproc.cli.features import features
from rl_preproc.cli.verify import verify
from rl_preproc.errors import RLPreprocError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (RLPreprocError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            click.echo("Interrupted.", err=True)
            sys.exit(130)


@click.group(cls=_Commands, commands=[inspect, verify, features, best, evaluate, export])
@click.version_option(package_name="rl-preproc")
def main() -> None:
    """Use a trained RLlib policy without RLlib's Algorithm."""
    for driver in ("SDL_AUDIODRIVER", "SDL_VIDEODRIVER"):  # Filming an env needs no sound card and no screen.
        os.environ.setdefault(driver, "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
