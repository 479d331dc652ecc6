from __future__ import annotations

from typing import Any

import click

from rl_preproc.cli import options
from rl_preproc.defaults import MAX_STEPS


@click.command()
@click.argument("checkpoint")
@click.option("--env", metavar="ID", help="A gymnasium id.  [default: the checkpoint's]")
@click.option("--episodes", type=click.IntRange(1), default=100, show_default=True)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Episode i starts from seed + i.")
@click.option("--workers", type=click.IntRange(0), default=0, show_default=True, help="Ray tasks; 0 starts no Ray.")
@click.option("--max-steps", type=click.IntRange(1), default=MAX_STEPS, show_default=True, help="Cut episodes here.")
@click.option("--plot", metavar="FILE", help="Draw the distribution of returns.")
@click.option("--gif", metavar="FILE", help="Film the first episode.")
@options.as_json
@options.device
@options.loading
def evaluate(
    checkpoint: str,
    env: str | None,
    episodes: int,
    seed: int,
    workers: int,
    max_steps: int,
    plot: str | None,
    gif: str | None,
    as_json: bool,
    **loading: Any,
) -> None:
    """Play seeded episodes and report their returns."""
    options.keep_ray_local()
    import rl_preproc
    from rl_preproc.policy.agents import Agents

    agents = Agents(checkpoint, loading)
    report = rl_preproc.evaluate(agents, env, episodes, seed, workers, max_steps=max_steps)
    click.echo(report.to_json() if as_json else str(report))
    if plot:
        rl_preproc.plot_returns(report, plot)
    if gif:
        rl_preproc.record_gif(agents, env, gif, seed)
