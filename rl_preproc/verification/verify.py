"""`verify`: check our answers against RLlib's, on the user's own checkpoint and env."""

from __future__ import annotations

import warnings
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from rl_preproc.checkpoints.description import AgentID, Reader
from rl_preproc.checkpoints.saved import SavedReader
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.errors import InputError, UnsupportedError, UntrustedCodeError
from rl_preproc.graph.notices import without_rllib_notices
from rl_preproc.graph.torch_state import default_torch_state
from rl_preproc.policy.loading import LoadOptions
from rl_preproc.policy.policy import Policy
from rl_preproc.verification import envs, recording
from rl_preproc.verification.recording import Step
from rl_preproc.verification.report import Verification
from rl_preproc.verification.restoring import RLlibCheckpoint
from rl_preproc.verification.scoring import compare


def verify(
    source: CheckpointSource,
    env: envs.EnvSource = None,
    trust_code: bool = False,
    *,
    episodes: int = 5,
    seed: int = 0,
    max_steps: int = 1000,
    **options: Any,
) -> Verification:
    """Replay a checkpoint in RLlib's own runner, and compare its actions, distribution inputs and values with ours.

    RLlib plays in this process with `explore=False` and frozen filters. No Ray starts.

    Example:
        >>> report = verify("runs/ppo", trust_code=True)
        >>> assert report, str(report)

    Args:
        source: An algorithm's checkpoint, or a Tune run, whose best checkpoint is taken.
        env: A gymnasium id, a name from Tune's `register_env`, an env class, or a function that makes an env.
            By default it is the checkpoint's own, with its `env_config`.
        trust_code: Must be True, because RLlib unpickles the checkpoint, which runs its code.
        episodes: How many to play.
        seed: Episode i starts from seed + i.
        max_steps: Cuts an episode.
        **options: Those of `Policy.from_checkpoint`. Every agent is compared, unless `module_id` or `agent_id`
            picks some.

    Returns:
        A report that is true only if every row matched. A mismatch raises nothing.
    """
    if isinstance(source, Policy):
        raise InputError("verify needs the RLlib checkpoint, and not a Policy; pass what from_checkpoint was given.")
    if not trust_code:
        raise UntrustedCodeError(
            "verify has RLlib unpickle the checkpoint, which runs any code in it. "
            "If you trust the checkpoint, pass trust_code=True (--trust-code)."
        )
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0), ("max_steps", max_steps, 1)):
        if not isinstance(value, Integral) or value < least:
            raise InputError(f"{name} is {value!r}; expected a whole number of at least {least}.")
    loading = LoadOptions.of({**options, "trust_code": True})
    reader = loading.open(source)
    if isinstance(reader, SavedReader):
        raise UnsupportedError(
            "this is a policy that rl_preproc saved, which RLlib cannot load. Verify the RLlib checkpoint that it "
            "came from; equal `policy.fingerprint`s show that the two are the same policy."
        )
    # Building networks draws random numbers, and RLlib warns of much that the user cannot act on.
    with torch.random.fork_rng([]), default_torch_state(), without_rllib_notices(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        checkpoint = RLlibCheckpoint(source, loading.classes or {})
        only = None if reader.multi_agent else Policy(loading.read_policy(reader), loading.device)
        steps = _play(checkpoint, env, only, int(episodes), int(seed), int(max_steps))
    played = [
        (only or _policy_of(reader, loading, module_id, agent), own)
        for (module_id, agent), own in _chosen(steps, reader, loading).items()
    ]
    return compare(played, int(episodes))


@torch.enable_grad()  # Curiosity trains a network of its own while it plays.
def _play(
    checkpoint: RLlibCheckpoint, source: envs.EnvSource, only: Policy | None, episodes: int, seed: int, max_steps: int
) -> list[Step]:
    with closing(envs.make_env(source, checkpoint.config)) as env:
        try:
            runner, learner_module = checkpoint.restore(env)
        except UnsupportedError:
            if only:  # The wrong env is the likelier cause.
                envs.require_fit(env, only)
            raise
        if only:
            envs.require_fit(recording.env_of(runner), only)
        try:
            with checkpoint.loading("play"):
                recording.freeze_filters(runner)
                return recording.record(runner, learner_module, episodes, seed, max_steps)
        except recording.EnvFailure as failure:
            reason = envs.explain(failure.__cause__ or failure, checkpoint.config.env_config)
    raise InputError(f"the env failed while RLlib played on it: {reason}. Mend it, or pass another as env (--env).")


def _chosen(steps: list[Step], reader: Reader, loading: LoadOptions) -> dict[tuple[str, AgentID | None], list[Step]]:
    """The steps of each module and agent that the options ask for."""
    groups = defaultdict(list)
    for step in steps:
        groups[step.module_id, step.agent].append(step)
    module_id = reader.default_module if loading.module_id is None else str(loading.module_id)
    chosen = list(groups)
    if module_id is not None:
        chosen = [(module, agent) for module, agent in chosen if module == module_id]
    if loading.agent_id is not None and reader.multi_agent:
        chosen = [(module, agent) for module, agent in chosen if str(agent) == str(loading.agent_id)]
    if not chosen:
        raise InputError(
            f"nothing to compare: in these episodes the modules and agents that acted were {list(groups)}. "
            "Choose module_id and agent_id among them, or play more episodes."
        )
    return {key: groups[key] for key in chosen}


def _policy_of(reader: Reader, loading: LoadOptions, module_id: str, agent: AgentID | None) -> Policy:
    """Where we can tell an agent's module ourselves, that choice is checked too. Otherwise it is RLlib's."""
    is_ours_to_choose = loading.module_id is None and agent is not None and reader.mapped_module(agent) is not None
    chosen = replace(loading, module_id=None if is_ours_to_choose else module_id, agent_id=agent)
    return Policy(chosen.read_policy(reader), loading.device)
