"""The names of a policy's outputs, and of a graph's inputs besides "obs"."""

from __future__ import annotations

from collections.abc import Sequence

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
    "embedding",
    "processed_obs",
)

LOGGED_ACTION = "logged_action"
NOISE = "noise"
PREV_REWARD = "prev_reward"
STATE_IN = "state_in."
STATE_OUT = "state_out."
# The state holds the policy's own last action, which a caller who took another overwrites.
PREV_ACTION = STATE_IN + "prev_action"


def checked(outputs: str | Sequence[str], offered: Sequence[str]) -> tuple[str, ...]:
    wanted = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs))
    for name in wanted or ("",):
        if name not in offered:
            found = f"this policy has no output {name!r}" if name in OUTPUTS else f"unknown output {name!r}"
            raise InputError(f"{found}. Choose from: {', '.join(offered)}.")
    return wanted
