"""The old stack's connectors. They, and not the config that usually leads to them, are what RLlib ran."""

from __future__ import annotations

from typing import Any

from rl_preproc.checkpoints.description import Settings
from rl_preproc.errors import UnsupportedError

Connectors = dict[str, Any]  # The saved arguments of each, by its class's name.

CLIP_REWARD = "ClipRewardAgentConnector"
PREPROCESS = "ObsPreprocessorConnector"
NORMALIZE = "NormalizeActionsConnector"
CLIP = "ClipActionsConnector"
FILTERS = ("MeanStdObservationFilterAgentConnector", "ConcurrentMeanStdObservationFilterAgentConnector")
_ORDER = (
    CLIP_REWARD,
    PREPROCESS,
    *FILTERS,
    "StateBufferConnector",
    "ViewRequirementAgentConnector",
    "ConvertToNumpyConnector",
    NORMALIZE,
    CLIP,
    "ImmutableActionsConnector",
)


def read_connectors(state: Settings, config: Settings, flattened: bool) -> Connectors:
    """The saved connectors; where there are none, those that do what RLlib did without them."""
    pipelines = state.get("connector_configs") or {}
    saved = [connector for kind in ("agent", "action") if kind in pipelines for connector in pipelines[kind][1]]
    if not saved:
        return _implied(config, flattened)
    names = [name for name, _ in saved]
    if unknown := [name for name in names if name not in _ORDER]:
        raise UnsupportedError(f"the old-stack connector {unknown[0]} is not supported.")
    if names != [name for name in _ORDER if name in names] or set(FILTERS) <= set(names):
        raise UnsupportedError(
            f"the old-stack connectors {names} are not supported in this order. Expected each once, in RLlib's order."
        )
    return dict(saved)


def _implied(config: Settings, flattened: bool) -> Connectors:
    connectors: Connectors = {PREPROCESS: None} if flattened else {}
    if config.get("observation_filter", "NoFilter") != "NoFilter":
        connectors[FILTERS[0]] = None
    if config["normalize_actions"]:
        connectors[NORMALIZE] = None
    if config["clip_actions"]:
        connectors[CLIP] = None
    # With connectors off, rewards were clipped only after the policy had read them.
    if config.get("enable_connectors"):
        limit = config.get("clip_rewards") or config.get("_is_atari")
        if limit is True or isinstance(limit, float):
            connectors[CLIP_REWARD] = {"sign": limit is True, "limit": abs(limit)}
    return connectors


def reward_clipping(connectors: Connectors) -> bool | float | None:
    """True for the reward's sign, a number for a limit, or None."""
    saved = connectors.get(CLIP_REWARD)
    if not saved:
        return None
    if saved["sign"]:
        return True
    return float(saved["limit"]) if saved["limit"] else None
