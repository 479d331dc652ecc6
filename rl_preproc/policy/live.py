"""`Policy.predict`: one step for a batch of NumPy values."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_preproc.errors import InputError
from rl_preproc.graph import names
from rl_preproc.policy import arguments
from rl_preproc.policy.values import NOT_FINITE, as_array, conform, expectation
from rl_preproc.runtime.noise import hash_rows, uniform
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import Arrays, Leaf, format_space, leaves, nest, pick

# An array or tensor with a row axis, a dict or tuple of them, or a sequence of rows.
Batch = ArrayLike | Mapping[Any, "Batch"] | Sequence["Batch"]


def predict(
    program: Program,
    obs: Batch,
    *,
    state: Arrays | None,
    prev_action: Batch | None,
    prev_reward: ArrayLike | None,
    action: Batch | None,
    seed: int | None,
) -> dict[str, Any]:
    feed = read(program, program.observed, obs, "obs")
    rows = len(feed[program.observed[0].name])
    arguments.check_action(program.outputs, action)
    if seed is not None and names.NOISE not in program.inputs:
        raise InputError("seed was passed, but only 'sampled_action' is random. Ask for that, or leave seed out.")
    if not program.initial_state:
        arguments.refuse_history(state, prev_action, prev_reward)
    if len(program.inputs) > 1:
        if names.NOISE in program.inputs:
            if seed is None:
                seed = secrets.randbits(64)
            keys = hash_rows([np.arange(rows), *feed.values()], rows, seed)
            feed[names.NOISE] = uniform(keys, program.inputs[names.NOISE].shape[0])
        if action is not None:
            feed |= read(program, leaves(program.action_space, names.LOGGED_ACTION), action, "action")
        if program.initial_state:
            feed |= _memory(program, rows, state, prev_action, prev_reward)
        arguments.check_rows(feed, rows)
    found = run(program, feed, rows)
    result = {
        name: found[name] if name in found else nest(space, name, found) for name, space in program.outputs.items()
    }
    if program.initial_state:
        result["state"] = {key: found[names.STATE_OUT + key] for key in program.initial_state}
    return result


def run(program: Program, feed: Arrays, rows: int) -> Arrays:
    found = program.run(feed, rows)
    if np.count_nonzero(finite := found.pop(names.FINITE)) < rows:
        raise InputError(f"row {finite.argmin()} {NOT_FINITE}.")
    return found


def read(program: Program, parts: list[Leaf], value: Any, label: str) -> Arrays:
    """Checked arrays from a dict or tuple of batches, or from a sequence of nested rows."""
    feed = {}
    for leaf in parts:
        name = ".".join(map(str, (label, *leaf.path))) if leaf.path else label
        try:
            if not leaf.path:
                values = as_array(value)
            elif not isinstance(value, Mapping | tuple):
                values = as_array([pick(row, leaf.path) for row in value])
            else:
                values = as_array(pick(value, leaf.path))
            if values.dtype == object:
                values = np.array(values.tolist(), np.float64)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"cannot read {name} as a batch of {format_space(leaf.space)} ({type(error).__name__}: {error}). Pass "
                "rows of one shape; of what env.reset() returns, only the first item is the observation."
            ) from error
        feed[leaf.name], bad = conform(values, leaf.space, program.inputs[leaf.name].dtype, name)
        if bad is not None:
            row = int(bad.argmax())
            raise InputError(f"{name} has {values[row]} in row {row}, but needs {expectation(leaf.space)}.")
    return feed


def _read_state(program: Program, rows: int, state: Arrays) -> Arrays:
    feed = {}
    for key, initial in program.initial_state.items():
        if not isinstance(state, Mapping) or key not in state or np.shape(state[key])[1:] != initial.shape:
            raise InputError(
                f"state must be a dict that has {key!r} with shape {(rows, *initial.shape)}. Pass the last "
                "result's state, and ask for the same outputs through a whole episode."
            )
        feed[names.STATE_IN + key] = np.asarray(as_array(state[key]), initial.dtype)
    return feed


def _memory(
    program: Program, rows: int, state: Arrays | None, prev_action: Batch | None, prev_reward: ArrayLike | None
) -> Arrays:
    arguments.require_state(state)
    feed = program.start(rows) if state is None else _read_state(program, rows, state)
    started = feed.get(names.STATE_IN + "started")
    if program.needs_prev_action:
        arguments.check_prev_action(program.outputs, prev_action, started)
        if prev_action is not None:
            feed |= read(program, leaves(program.action_space, names.PREV_ACTION), prev_action, "prev_action")
    if program.needs_prev_reward:
        arguments.check_prev_reward(prev_reward, started)
        feed |= read(program, arguments.REWARD, np.zeros(rows) if prev_reward is None else prev_reward, "prev_reward")
    return feed
