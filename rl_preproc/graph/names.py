"""The names of a policy's outputs, and of a graph's inputs besides "obs"."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from rl_preproc.errors import InputError

OUTPUTS = (
    "action",
    "sampled_action",
    "dist_inputs",
    "probs",
    "entropy",
    "logp",
    "value",
    "q_values",
    "q_logged",
    "embedding",
    "processed_obs",
)
# The outputs that take the logged action as an input.
SCORE_LOGGED_ACTION = ("logp", "q_logged")

LOGGED_ACTION = "logged_action"
NOISE = "noise"
FINITE = "finite"  # An output of every program: whether the row got through the network without overflow.
PREV_REWARD = "prev_reward"
STATE_IN = "state_in."
STATE_OUT = "state_out."
# The state holds the policy's own last action, which a caller who took another overwrites.
PREV_ACTION = STATE_IN + "prev_action"


def scoring(outputs: Collection[str]) -> str | None:
    """The first of these outputs that needs the logged action, if any does."""
    return next((name for name in SCORE_LOGGED_ACTION if name in outputs), None)


def checked(outputs: str | Sequence[str], offered: Sequence[str]) -> tuple[str, ...]:
    wanted = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs))
    for name in wanted or ("",):
        if name not in offered:
            found = f"this policy has no output {name!r}" if name in OUTPUTS else f"unknown output {name!r}"
            raise InputError(f"{found}. Choose from: {', '.join(offered)}.")
    return wanted
