"""Which arguments a step needs and which it would ignore: one rule for `predict` and for a layer."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_preproc.errors import InputError
from rl_preproc.graph import names
from rl_preproc.spaces import Leaf, unbounded

if TYPE_CHECKING:
    import torch

NO_STATE: Any = type("NoState", (), {"__repr__": lambda _: "..."})()
REWARD = [Leaf(names.PREV_REWARD, (), unbounded(()))]


def check_action(outputs: Collection[str], action: object) -> None:
    output = names.scoring(outputs)
    if output and action is None:
        raise InputError(f"the output {output!r} needs the actions to score; pass action=...")
    if action is not None and not output:
        raise InputError(
            f"action was passed, but none of {list(outputs)} depends on it. Ask for 'q_logged', the critic's "
            "Q of that action, or for 'logp'; or leave it out."
        )


def check_rows(feed: Mapping[str, np.ndarray | torch.Tensor], rows: int) -> None:
    for name, values in feed.items():
        if values.shape[0] != rows:
            raise InputError(f"{name} has {len(values)} rows, but the observations have {rows}.")


def refuse_history(state: Sized | None, prev_action: object, prev_reward: object) -> None:
    has_state = state is not NO_STATE and state is not None and len(state) > 0
    if has_state or prev_action is not None or prev_reward is not None:
        raise InputError(
            "this policy has no memory, so it would ignore state, prev_action and prev_reward. Pass them only where "
            "policy.has_memory is true."
        )


def require_state(state: object) -> None:
    if state is NO_STATE:
        raise InputError(
            "this policy has memory, so each row is one step of its own episode. Pass state=None on the first "
            "step and result['state'] after it. For logged episodes use PolicyPreprocessor."
        )


def check_prev_action(outputs: Collection[str], prev_action: object, started: np.ndarray | torch.Tensor | None) -> None:
    """For a policy that reads the last action. `started` marks the rows that are past their first step."""
    if prev_action is None and "sampled_action" in outputs and started is not None and started.any():
        raise InputError(
            "this policy reads the last action, and the state holds the greedy one, not the sample. After the first "
            "step pass prev_action=..., the action that the env received."
        )


def check_prev_reward(prev_reward: object, started: np.ndarray | torch.Tensor | None) -> None:
    """For a policy that reads the last reward."""
    if prev_reward is None and started is not None and started.any():
        raise InputError("this policy reads the last reward; pass prev_reward=... after the first step.")
