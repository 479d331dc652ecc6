"""Put the steps that RLlib took through our table stage, as Ray Data would, and sum up how the answers compare."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray
from gymnasium.spaces import Box, Space

from rl_preproc.errors import InputError
from rl_preproc.policy.policy import Policy
from rl_preproc.spaces import leaves, pick
from rl_preproc.tables import arrays
from rl_preproc.tables.options import ColumnOptions
from rl_preproc.tables.stage import Stage
from rl_preproc.verification.comparison import Rows, Scale, distance, numbers, tied_rows, wrong_rows
from rl_preproc.verification.recording import Step
from rl_preproc.verification.report import Difference, Verification


class _Row(NamedTuple):
    is_wrong: bool
    distance: float
    step: Step
    ours: np.ndarray
    theirs: np.ndarray


def compare(played: Sequence[tuple[Policy, list[Step]]], episodes: int) -> Verification:
    """Each policy comes with the steps that one agent took through one module."""
    rows: dict[str, list[_Row]] = defaultdict(list)
    ties = 0
    not_compared: set[str] = set()
    for policy, steps in played:
        if policy.description.network.name.endswith("RandomRLModule"):
            not_compared.add(f"the random actions of module {steps[0].module_id!r}")
            continue
        theirs = _their_outputs(policy, steps)
        ours = _our_outputs(policy, steps, [name for name in theirs if name in policy.available_outputs])
        expected = {"dist_inputs", "value"}.intersection(policy.available_outputs)
        not_compared |= expected.union(theirs).difference(ours)
        scales = {name: _scale(policy, name, theirs[name]) for name in ours}
        tied: set[int] = set()
        if logits := theirs.get("dist_inputs") or theirs.get("q_values"):
            tied = set(tied_rows(ours["action"], theirs["action"], logits, policy.action_space, scales["action"]))
        ties += len(tied)
        for name in ours:
            forgiven = tied if name == "action" else set()
            rows[name] += _judged(steps, ours[name], theirs[name], scales[name], forgiven)
    if not rows:
        raise InputError("nothing to compare: only modules that act at random were chosen. Pass another module_id.")
    return Verification(
        rows=len(rows["action"]),
        episodes=episodes,
        differences={name: _summary(own) for name, own in rows.items()},
        ties=ties,
        not_compared=sorted(not_compared),
        ray_version=ray.__version__,
    )


def _their_outputs(policy: Policy, steps: list[Step]) -> dict[str, list[np.ndarray]]:
    actions = numbers(_column(policy.action_space, [step.action for step in steps]))
    return {"action": actions} | {name: numbers(step.outputs[name] for step in steps) for name in steps[0].outputs}


def _our_outputs(policy: Policy, steps: list[Step], outputs: list[str]) -> dict[str, list[np.ndarray]]:
    table = pa.table(
        {
            "episode": [step.episode for step in steps],
            "t": [step.t for step in steps],
            "obs": _column(policy.observation_space, [step.obs for step in steps]),
            "action": _column(policy.action_space, [step.action for step in steps]),
            "reward": [step.reward for step in steps],
        }
    )
    options = ColumnOptions(
        outputs=outputs, episode_column="episode", step_column="t", action_column="action", reward_column="reward"
    )
    columns = Stage.of({None: policy}, options).compute(table)
    return dict(zip(outputs, map(numbers, columns)))


def _column(space: Space, values: list[object]) -> pa.Array:
    stacked = {leaf.name: np.array([pick(value, leaf.path) for value in values]) for leaf in leaves(space, "x")}
    return arrays.from_leaves(space, "x", stacked)


def _scale(policy: Policy, output: str, theirs: Rows) -> Scale:
    if output == "action":
        parts = [leaf.space for leaf in leaves(policy.action_space, "")]
        return np.concatenate([_stretch(part) for part in parts]) if policy.description.unsquash else 0
    found = np.concatenate(theirs)
    if output == "value":
        found = np.abs(found)
    return float(found[np.isfinite(found)].max(initial=0))  # A very negative logit is a mask, and no measure.


def _stretch(space: Space) -> np.ndarray:
    """By how much unsquashing multiplies each number's rounding."""
    if isinstance(space, Box) and space.is_bounded() and space.low.dtype.kind == "f":
        return np.ravel(space.high.astype(float) - space.low) / 2
    return np.zeros(space.shape or ()).ravel()


def _judged(steps: list[Step], ours: Rows, theirs: Rows, scale: Scale, forgiven: set[int]) -> list[_Row]:
    wrong = set(wrong_rows(ours, theirs, scale)) - forgiven
    rows = []
    for row, step in enumerate(steps):
        apart = 0.0 if row in forgiven else distance(ours[row], theirs[row])
        rows.append(_Row(row in wrong, apart, step, ours[row], theirs[row]))
    return rows


def _summary(rows: list[_Row]) -> Difference:
    worst = max(rows, key=lambda row: (row.is_wrong, row.distance))
    return Difference(
        rows=len(rows),
        wrong_rows=sum(row.is_wrong for row in rows),
        largest=worst.distance,
        episode=worst.step.episode,
        step=worst.step.t,
        agent=worst.step.agent,
        ours=worst.ours.tolist(),
        rllib=worst.theirs.tolist(),
    )
