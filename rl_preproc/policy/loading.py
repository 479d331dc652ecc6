"""The options of loading a policy, some of which settle what a checkpoint's files leave open."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Space

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import AgentID, Description, Part, Reader
from rl_preproc.checkpoints.foreign import RefusingReader
from rl_preproc.checkpoints.formats import open_source
from rl_preproc.checkpoints.given import Given
from rl_preproc.checkpoints.saved import SavedReader
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError, InputError, UnsupportedError
from rl_preproc.policy.selection import select
from rl_preproc.spaces import children, format_space, has_box, leaves, order_is_open


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """`Policy.from_checkpoint`'s options; its docstring explains them."""

    module_id: str | None = None
    agent_id: AgentID | None = None
    trust_code: bool = False
    device: str = "cpu"
    classes: Mapping[str, type] | None = None
    accept_empty_filter: bool = False
    skip_connectors: bool = False
    normalize_actions: bool | None = None
    dict_order: str | None = None
    config: Mapping[str, object] | None = None
    observation_space: Space | None = None
    action_space: Space | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> LoadOptions:
        """From the keyword arguments that a caller had no use for itself."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise InputError(
                f"unknown argument {unknown[0]!r}. Besides the function's own, which help() lists, it takes those "
                f"of Policy.from_checkpoint: {', '.join(known)}."
            )
        return cls(**options)

    def open(self, source: CheckpointSource) -> Reader:
        return open_source(source, Trust(self.classes) if self.trust_code else None, self.given)

    @property
    def given(self) -> Given:
        return Given(self.config, self.observation_space, self.action_space)

    def read_policy(self, reader: Reader) -> Description:
        """The chosen policy. Where a guess could make it act wrongly, it is refused until an option settles that."""
        with decoding.reading("the checkpoint"):
            if isinstance(reader, RefusingReader):
                reader.refuse()
            policy = select(reader, self.module_id, self.agent_id)
            self.given.require_same_spaces(policy)
            if self.config and (isinstance(reader, SavedReader) or policy.api_stack != "old"):
                raise InputError("config is for old checkpoints that lack theirs, and this one does not; leave it out.")
            if isinstance(reader, SavedReader):
                return policy
            self._check_filter(policy)
            self._check_unsaved_step(policy)
            if policy.unsquash is None:
                self._check_lone_module(policy)
            steps = [self._with_order(part, policy.observation_space) for part in policy.observation_steps]
            return dataclasses.replace(policy, observation_steps=steps, unsquash=self._unsquash(policy))

    def _check_filter(self, policy: Description) -> None:
        if policy.has_empty_filter and not self.accept_empty_filter:
            raise CheckpointError(
                "the MeanStdFilter was saved with no samples, so the policy would not act as it did in training. "
                "RLlib does this when it fails to merge remote runners' filters; put the filter first among the "
                "connectors and train again. To use it anyway, pass accept_empty_filter=True (--accept-empty-filter)."
            )

    def _check_unsaved_step(self, policy: Description) -> None:
        if policy.unsaved_step and not self.skip_connectors:
            raise UnsupportedError(
                f"this policy was trained offline through its {policy.unsaved_step}, which RLlib does not save, so "
                "the network may expect other observations than the raw ones. If that step leaves observations "
                "alone, or yours have been through it, pass skip_connectors=True (--skip-connectors)."
            )

    def _check_lone_module(self, policy: Description) -> None:
        # A filter leaves its clipping range as every Box's bounds, and flattening leaves none.
        boxes = [leaf.space for leaf in leaves(policy.network_space, "") if isinstance(leaf.space, Box)]
        bounds = {float(x) for box in boxes for x in np.unique([-box.low.astype(float), box.high])}
        if len(bounds) == 1 and not self.skip_connectors:
            raise CheckpointError(
                f"this module was saved without its algorithm, and takes {policy.network_space}, which may have come "
                "from a MeanStdFilter. Pass the algorithm's checkpoint, which has the connectors. If training had "
                "none, or your observations have been through them, pass skip_connectors=True (--skip-connectors)."
            )

    def _unsquash(self, policy: Description) -> bool:
        given, saved = self.normalize_actions, policy.unsquash
        if not has_box(policy.action_space):
            return bool(saved)
        if saved is None and given is None:
            raise CheckpointError(
                "this module was saved without its algorithm, so it is unknown how its Box actions were scaled. Pass "
                "the algorithm's checkpoint, or normalize_actions=True (RLlib's default) or False, as in training."
            )
        if saved is not None and given is not None and saved != given:
            raise InputError(
                f"normalize_actions is {given}, but the checkpoint was trained with {saved}; leave it out."
            )
        return bool(saved or given)

    def _with_order(self, part: Part, space: Space) -> Part:
        unsorted = _unsorted(space) if part.is_old_preprocessor else None
        if unsorted is None:
            return part
        if self.dict_order not in ("sorted", "space"):
            raise CheckpointError(
                f"the old stack flattened {format_space(unsorted)} by sorted keys if the env gave plain dicts, and as "
                f"{list(unsorted.keys())} if it gave OrderedDicts in its space's order. The checkpoint does not say "
                "which; pass dict_order='sorted' or 'space' (--dict-order)."
            )
        return part.with_dict_order(self.dict_order)


def _unsorted(space: Space) -> Dict | None:
    """A Dict in the space that can be flattened in two ways."""
    if isinstance(space, Dict) and order_is_open(space):
        return space
    for _, part in children(space) or ():
        if (found := _unsorted(part)) is not None:
            return found
    return None
