"""The result of `evaluate`."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """A value for each episode, in episode order. `cut` marks those that reached `max_steps`."""

    returns: np.ndarray
    lengths: np.ndarray
    metrics: dict[str, np.ndarray]
    cut: np.ndarray
    seed: int
    max_steps: int

    @cached_property
    def summary(self) -> dict[str, dict[str, Any]]:
        """Mean and interquartile mean of each quantity, with 95% bootstrap intervals, over so many `episodes`."""
        # NaN is how a metric says that it has no value for an episode.
        measured = {name: values[~np.isnan(values)] for name, values in self.metrics.items()}
        return {name: _summarise(x) for name, x in {"return": self.returns, "length": self.lengths, **measured}.items()}

    def to_json(self) -> str:
        def listed(values: np.ndarray) -> list[float | None]:
            return [value if np.isfinite(value) else None for value in values.tolist()]

        content = {
            "episodes": len(self.returns),
            "seed": self.seed,
            "max_steps": self.max_steps,
            "summary": self.summary,
            "returns": listed(self.returns),
            "lengths": listed(self.lengths),
            "cut": self.cut.tolist(),
            "metrics": {name: listed(values) for name, values in self.metrics.items()},
        }
        return json.dumps(content)

    def __str__(self) -> str:
        rows = [[f"{len(self.returns)} episodes", "mean", "95% interval", "interquartile mean", "95% interval"]]
        for name, found in self.summary.items():
            rows.append([name])
            for key in ("mean", "iqm"):
                if found[key] is None:
                    rows[-1] += ["-", "-"]
                else:
                    low, high = found[f"{key}_interval"]
                    rows[-1] += [f"{found[key]:.5g}", f"{low:.5g} to {high:.5g}"]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
        for name, found in self.summary.items():
            if missing := len(self.returns) - found["episodes"]:
                lines.append(f"{name} has no value in {missing} episodes.")
            elif found["mean"] is None:
                lines.append(f"{name} is NaN or infinite in some episodes, so it has no mean.")
        if self.cut.any():
            lines.append(f"{self.cut.sum()} episodes were cut at max_steps={self.max_steps}.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Report({len(self.returns)} episodes, mean return {self.returns.mean():.5g})"


def _summarise(values: np.ndarray) -> dict[str, Any]:
    from scipy import stats

    def iqm(sample: np.ndarray, axis: int = 0) -> np.ndarray:
        return stats.trim_mean(sample, 0.25, axis=axis)

    summary: dict[str, Any] = {"episodes": len(values)}
    known = len(values) and np.isfinite(values).all()
    for name, statistic in (("mean", np.mean), ("iqm", iqm)):
        summary[name] = float(statistic(values)) if known else None  # type: ignore[operator]
        summary[f"{name}_interval"] = [summary[name]] * 2
        if known and len(values) > 1:
            options = {"n_resamples": 2000, "batch": 100, "method": "percentile", "random_state": 0}
            interval = stats.bootstrap((values,), statistic, **options).confidence_interval
            summary[f"{name}_interval"] = [float(bound) for bound in interval]
    return summary
