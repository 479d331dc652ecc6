"""`PolicyPreprocessor`: a policy as a Ray Data preprocessor."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.data import Preprocessor

from rl_preproc.checkpoints.sources import CheckpointSource, PathOrURI
from rl_preproc.cluster import gpus
from rl_preproc.cluster.broadcast import Broadcast
from rl_preproc.data import plan, stored
from rl_preproc.data.workers import Workers
from rl_preproc.errors import InputError
from rl_preproc.logs import recorded
from rl_preproc.logs.files import Paths, find_files
from rl_preproc.logs.logs import Logs
from rl_preproc.logs.readers import ReadOptions
from rl_preproc.policy.agents import Agents, PolicySource
from rl_preproc.storage import Location
from rl_preproc.tables import batches
from rl_preproc.tables.options import ColumnOptions
from rl_preproc.tables.stage import Stage

if TYPE_CHECKING:
    from rl_preproc.data.chains import StorableChain


class PolicyPreprocessor(Preprocessor):
    """Adds a policy's outputs to a table as new columns. The other columns pass through.

    Example:
        >>> pre = PolicyPreprocessor("runs/ppo/checkpoint_000003", outputs=["action", "value"])
        >>> pre.read("logs").write_parquet("features")

    Args:
        policy: A `Policy`, a source that `Policy.from_checkpoint` takes, or a dict of either by agent id.
        obs_column: The column of raw observations, or a list of scalar columns in order.
        outputs: Names from `Policy.available_outputs`.
        prefix: What each new column's name starts with.
        episode_column: Episode ids, for a policy with memory.
        step_column: 0, 1, 2, ... within each episode, for a policy with memory.
        action_column: The logged action, as the env received it.
        reward_column: The reward that followed that action.
        agent_column: Agent ids, which route each row to its agent's policy.
        seed: Fixes the draws of `sampled_action`.
        raw_actions: The logged actions are the network's own, before unsquashing, as in RLlib's recordings.
        on_bad_rows: "error", or "null" to give null outputs to rows that have no valid input.
        split_vectors: Give each number of a vector its own column, as in policy_embedding_0, for scalers and trees.
        num_gpus: The share of a GPU that each worker takes, for a policy on "cuda". By default a whole one where
            the cluster has several, and else a quarter.
        **loading: Further arguments of `Policy.from_checkpoint`, where `policy` is a source.
    """

    _is_fittable = False

    def __init__(
        self,
        policy: PolicySource,
        obs_column: str | Sequence[str] = "obs",
        outputs: str | Sequence[str] = ("action",),
        prefix: str = "policy_",
        episode_column: str | None = None,
        step_column: str | None = None,
        action_column: str | None = None,
        reward_column: str | None = None,
        agent_column: str | None = None,
        seed: int = 0,
        *,
        raw_actions: bool = False,
        on_bad_rows: str = "error",
        split_vectors: bool = False,
        num_gpus: float | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        self.options = ColumnOptions(
            obs_column=obs_column,
            outputs=outputs,
            prefix=prefix,
            episode_column=episode_column,
            step_column=step_column,
            action_column=action_column,
            reward_column=reward_column,
            agent_column=agent_column,
            seed=seed,
            raw_actions=raw_actions,
            on_bad_rows=on_bad_rows,
            split_vectors=split_vectors,
        )
        if num_gpus is not None and not 0 < num_gpus <= 1:
            raise InputError(f"num_gpus is {num_gpus}; expected a share of one GPU, above 0 and up to 1.")
        self.policies = Agents(policy, loading).routed(by_agent=agent_column is not None)
        self.num_gpus = num_gpus
        self.broadcast = Broadcast(Stage.of(self.policies, self.options))

    @property
    def stage(self) -> Stage:
        return self.broadcast.value

    @property
    def gpu_share(self) -> float:
        """What each Ray worker takes on the present cluster."""
        on_gpu = any(policy.device != "cpu" for policy in self.policies.values())
        return gpus.share(self.num_gpus) if on_gpu else 0

    @property
    def policy(self) -> Any:
        """The `Policy`, or a dict of them by agent id as text."""
        return self.policies.get(None) or self.policies

    def get_input_columns(self) -> list[str]:
        return self.options.inputs

    def get_output_columns(self) -> list[str]:
        return list(self.stage.added)

    def read(
        self,
        paths: Paths,
        *,
        format: str | None = None,
        encoding: str = "utf-8",
        delimiter: str | None = None,
        decimal: str | None = None,
        quoting: str | None = None,
        recording: bool | None = None,
        raw_recording: bool = False,
        concurrency: int | None = None,
        verbose: bool = False,
    ) -> ray.data.Dataset:
        """Files as a lazy Dataset with the policy's columns. It is faster than `transform` after one of Ray's reads.

        Args:
            paths: A file, folder, glob or URI, or a list of them: Parquet, CSV, JSON Lines or RLlib's recordings.
            format: "parquet", "csv" or "jsonl". By default the files' ending tells.
            encoding: Of text files.
            delimiter: Of CSV. By default the header tells.
            decimal: Of CSV, "." or ",". By default the numbers tell.
            quoting: Of CSV: "none" if quotes are ordinary characters, "strict" if each pair is meant.
            recording: Whether RLlib wrote the files. By default their columns tell.
            raw_recording: The RLlib recording holds the env's own observations, unchanged by connectors.
            concurrency: The most workers that apply the policy at a time.
            verbose: Show Ray's full output when the Dataset runs, in place of one line.
        """
        reading = ReadOptions(
            format=format, encoding=encoding, delimiter=delimiter, decimal=decimal, quoting=quoting, recording=recording
        )
        logs = Logs.scan(find_files(paths, format), reading, self.options)
        stage = recorded.fit_stage(self.stage, self.policies.values(), logs.sources, raw_recording)
        return plan.read(logs, stage, Workers(num_gpus=self.gpu_share, concurrency=concurrency), verbose)

    def _transform(
        self,
        ds: ray.data.Dataset,
        batch_size: int | None,
        num_cpus: float | None = None,
        memory: float | None = None,
        concurrency: int | tuple[int, ...] | None = None,
    ) -> ray.data.Dataset:
        if not isinstance(ds, ray.data.Dataset):
            raise InputError(
                f"expected a Ray Dataset, but got {type(ds).__name__}. Pass paths to read, and a table in memory to "
                "transform_batch."
            )
        if batch_size and (isinstance(batch_size, str) or batch_size < 0):
            raise InputError(f"batch_size is {batch_size!r}; expected a positive number of rows, or None.")
        most = max(concurrency) if isinstance(concurrency, tuple) else concurrency
        workers = Workers(num_gpus=self.gpu_share, num_cpus=num_cpus, memory=memory, concurrency=most)
        return plan.transform(ds, self.broadcast, workers, batch_size)

    def _transform_batch(self, data: batches.Batch) -> batches.Batch:
        return batches.apply(self.stage, data)

    def _transform_arrow(self, table: pa.Table) -> pa.Table:
        return self.stage(table)

    def save(self, folder: PathOrURI) -> None:
        """Store the policy with its column settings, as in a Train checkpoint's folder. No pickle, no code."""
        stored.write(stored.PolicyStep(self.policies, self.options), Location.of(folder))

    @classmethod
    def load(
        cls, folder: CheckpointSource, device: str = "cpu", trust_code: bool = False
    ) -> PolicyPreprocessor | StorableChain:
        """Open what `save` wrote: a `PolicyPreprocessor`, or a `Chain` that has `read` and `save` too.

        Args:
            folder: A path, a URI, or a Ray Train `Checkpoint` or `Result`.
            device: "cpu" or "cuda".
            trust_code: Unpickle a Chain's steps other than policies, which can run any code.
        """
        from rl_preproc.data.chains import StorableChain  # That module imports this one.

        def build(step: stored.Step) -> Preprocessor:
            if isinstance(step, list):
                return StorableChain(*map(build, step))
            if isinstance(step, stored.PolicyStep):
                return cls(step.policies.get(None) or step.policies, **dataclasses.asdict(step.options))
            return step

        return build(stored.read(Location.of(folder), device, trust_code))

    def __repr__(self) -> str:
        return f"PolicyPreprocessor({self.policy!r}, {self.options.inputs} -> {self.options.added})"
