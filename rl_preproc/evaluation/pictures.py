"""Plots and animations. They need the `plot` extra."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
from PIL import Image

from rl_preproc.checkpoints.ranking import rank_checkpoints
from rl_preproc.checkpoints.sources import PathOrURI, RunSource
from rl_preproc.checkpoints.trials import read_trials
from rl_preproc.defaults import METRIC
from rl_preproc.errors import InputError, RLPreprocError
from rl_preproc.evaluation import envs
from rl_preproc.evaluation.play import Player
from rl_preproc.evaluation.report import Report
from rl_preproc.policy.agents import Agents, PolicySource
from rl_preproc.storage import Location

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEGEND_TRIALS = 8


def plot_returns(report: Report, file: PathOrURI | None = None) -> Figure:
    """A histogram of the returns with their mean and interquartile mean, as a matplotlib Figure."""
    figure, axes = _axes(f"Returns of {len(report.returns)} episodes", "return", "episodes")
    if not np.isfinite(returns := report.returns).all():
        raise InputError("some returns are NaN or infinite, and cannot be drawn. Check the env's rewards.")
    bins: Any = 20
    if (returns == returns.round()).all():  # Bins of a fractional width would show gaps that are not there.
        width = np.ptp(returns) // 25 + 1
        bins = np.arange(returns.min() - 0.5, returns.max() + width, width)
    axes.hist(returns, bins=bins, color="#9db7d5", edgecolor="white")
    summary = report.summary["return"]
    for key, label, colour in (("mean", "mean", "#c0392b"), ("iqm", "interquartile mean", "#1e6b3a")):
        axes.axvline(summary[key], color=colour, label=f"{label} {summary[key]:.4g}, with its 95% interval")
        axes.axvspan(*summary[f"{key}_interval"], color=colour, alpha=0.12, linewidth=0)
    axes.yaxis.get_major_locator().set_params(integer=True)
    return _finish(figure, file)


def plot_learning_curves(
    run: RunSource, file: PathOrURI | None = None, metric: str = METRIC, mode: str = "max"
) -> Figure:
    """Each trial's metric by iteration, with dots on checkpoints and a star on the best, as a Figure."""
    ranked, trials = rank_checkpoints(run, metric, mode), read_trials(run)
    figure, axes = _axes("Learning curves; dots are checkpoints", "training iteration", _text(metric))
    for trial in trials:
        scores = dict(sorted(trial.scores(metric).items()))
        saved = {one.iteration for one in ranked if one.trial == trial.name}
        label = " " + _text(trial.name) if len(trials) <= _LEGEND_TRIALS else None  # A leading _ would hide it.
        axes.plot(list(scores), list(scores.values()), "o-", markevery=[i in saved for i in scores], label=label)
    best = ranked[0]
    axes.plot(
        best.iteration, best.score, "*", markersize=18, color="gold", mec="black", label=f"best: {best.score:.4g}"
    )
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _finish(figure, file)


def record_gif(
    policy: PolicySource | Agents,
    env: envs.EnvSource,
    file: PathOrURI,
    seed: int = 0,
    max_steps: int = 1000,
    **loading: object,
) -> None:
    """Write one episode, up to `max_steps`, as a GIF. A factory must make its env with render_mode="rgb_array"."""
    frames: list[Image.Image] = []
    rates: list[float] = []
    target, agents = Location.of(file).free_for(".gif"), Agents.of(policy, loading)
    make_env = envs.factory(env, agents, render_mode="rgb_array")

    def filmed(call: Callable[..., object], made: gym.Env) -> Callable[..., object]:
        def run(*args: object, **kwargs: object) -> object:
            result = call(*args, **kwargs)
            try:
                frame: object = made.render()
            except gym.error.DependencyNotInstalled as error:
                raise RLPreprocError(f"the env cannot draw itself: {error}") from error
            if not isinstance(frame, np.ndarray):
                raise InputError("the env's render() gave no image; make it with render_mode='rgb_array'.")
            frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
            return result

        return run

    def make_filmed() -> gym.Env:
        made: Any = make_env()
        made.reset, made.step = filmed(made.reset, made), filmed(made.step, made)
        rates.append(made.metadata.get("render_fps", 30))
        return made

    list(Player.of(agents, make_filmed, seed, max_steps, record=False).play([range(1)]))
    content = io.BytesIO()
    frames[0].save(content, "GIF", save_all=True, append_images=frames[1:], duration=max(20, 1000 / rates[0]), loop=0)
    target.replace(content.getvalue())


def _text(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib would read it as mathematics.


def _axes(title: str, x: str, y: str) -> tuple[Figure, Any]:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise RLPreprocError('plots need matplotlib; install the extra, as with pip install ".[plot]".') from error
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _finish(figure: Figure, file: PathOrURI | None) -> Figure:
    figure.legend(loc="outside lower center", frameon=False, fontsize="small")
    if file is not None:
        target, content = Location.of(file), io.BytesIO()
        if (kind := target.name.rpartition(".")[2].lower()) not in ("png", "svg", "pdf", "jpg", "jpeg"):
            raise InputError(f"cannot tell a picture format from {target.name!r}; end it in .png, .svg or .pdf.")
        figure.savefig(content, format=kind, dpi=120)
        target.replace(content.getvalue())
    return figure
