"""`generate_features`: run what is not yet done, and publish the result."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pyarrow.parquet as pq
from tqdm import tqdm

from rl_preproc.checkpoints.sources import PathOrURI
from rl_preproc.cluster import capacity, connection, gpus
from rl_preproc.cluster.tasks import run_tasks
from rl_preproc.defaults import RESOURCE_TIMEOUT_S
from rl_preproc.errors import InputError, OutputError
from rl_preproc.features.folder import Folder, Job, Manifest
from rl_preproc.features.work import DealPiece, ScoreBucket, ScorePiece, Task, Worker
from rl_preproc.logs import recorded
from rl_preproc.logs.files import Paths, find_files
from rl_preproc.logs.logs import Logs, LogStage
from rl_preproc.logs.pieces import cut
from rl_preproc.logs.readers import ReadFailure, ReadOptions
from rl_preproc.policy.agents import Agents, PolicySource
from rl_preproc.runtime.threads import in_threads, usable_cores
from rl_preproc.storage import Location
from rl_preproc.tables import arrays
from rl_preproc.tables.options import FIRST_OPTIONS, ColumnOptions, stored_settings
from rl_preproc.tables.stage import Stage

Options = TypeVar("Options", ColumnOptions, ReadOptions)
Engine = Callable[[Sequence[Task]], Generator[int, None, None]]  # Yields the rows that each task finished.

# Those of the first release, which are part of every job's id. A new option does not belong here.
_FIRST_READ_OPTIONS = ("format", "encoding", "delimiter", "decimal")


@dataclass(frozen=True)
class Features:
    """A finished feature folder. `new_rows` are those that this call computed."""

    path: str
    rows: int
    new_rows: int
    bad_rows: int
    columns: list[str]
    seconds: float


def generate_features(
    checkpoint: PolicySource,
    input: Paths,
    output: PathOrURI,
    *,
    overwrite: bool = False,
    engine: str | None = None,
    address: str | None = None,
    raw_recording: bool = False,
    num_gpus: float | None = None,
    resource_timeout: float = RESOURCE_TIMEOUT_S,
    progress: bool = True,
    **options: Any,
) -> Features:
    """Apply a policy to files, and write Parquet with each row exactly once. A rerun resumes.

    Args:
        checkpoint: What `PolicyPreprocessor` takes as its policy.
        input: What `PolicyPreprocessor.read` takes: files, folders, globs or URIs.
        output: The feature folder or its URI.
        overwrite: Replace the result of a different job, once the new one is whole.
        engine: "ray" or "threads". By default Ray if one runs in this process or is named, and else threads.
        address: The Ray cluster to join. By default `RAY_ADDRESS`, or a local Ray.
        raw_recording: The RLlib recording holds the env's own observations, unchanged by connectors.
        num_gpus: The share of a GPU that each Ray worker takes, for a policy on "cuda".
        resource_timeout: The seconds to wait for a cluster to have room.
        progress: Show a bar on a terminal.
        **options: Those of `PolicyPreprocessor` and of its `read`.
    """
    began = time.perf_counter()
    columns, reading = _take(ColumnOptions, options), _take(ReadOptions, options)
    on_ray = _wants_ray(engine, address)
    root = Location.of(output)
    files = find_files(input, reading.format, root)
    policies = Agents(checkpoint, options).routed(by_agent=columns.agent_column is not None)
    fingerprints = {str(agent): policy.fingerprint for agent, policy in policies.items()}
    job = Job(
        policy_fingerprint=policies[None].fingerprint if None in policies else fingerprints,
        inputs=[{"path": file.location.key, "size": file.size, "modified_ns": file.modified_ns} for file in files],
        settings=stored_settings(columns, FIRST_OPTIONS) | stored_settings(reading, _FIRST_READ_OPTIONS),
    )
    folder, new_rows = Folder(root, job, overwrite), 0
    with folder.locked():
        if manifest := folder.finished():
            folder.tidy()
        else:
            logs = Logs.scan(files, reading, columns)
            stage = recorded.fit_stage(Stage.of(policies, columns), policies.values(), logs.sources, raw_recording)
            worker = Worker(LogStage(stage, logs), logs.schema, folder.claim)
            on_gpu = any(policy.device != "cpu" for policy in policies.values())
            running = _on_ray(worker, address, on_gpu, num_gpus, resource_timeout) if on_ray else _on_threads(worker)
            with running as run:
                parts, new_rows = _write_parts(run, logs, stage, folder, progress)
            manifest = _publish(worker.stage, folder, parts, logs.rows)
    seconds = time.perf_counter() - began
    return Features(str(root), manifest.rows, new_rows, manifest.bad_rows, manifest.columns, seconds)


def _take(cls: type[Options], options: dict[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(cls) if field.name in options]
    return cls(**{name: options.pop(name) for name in names})


def _wants_ray(engine: str | None, address: str | None) -> bool:
    if engine not in (None, "ray", "threads"):
        raise InputError(f"engine is {engine!r}; expected 'ray' or 'threads'.")
    if engine == "threads" and address:
        raise InputError("address names a Ray cluster, but engine is 'threads'; leave one of them out.")
    return engine == "ray" if engine else connection.is_named(address)


@contextmanager
def _on_threads(worker: Worker) -> Iterator[Engine]:
    yield lambda tasks: in_threads(worker, tasks, usable_cores())


@contextmanager
def _on_ray(worker: Worker, address: str | None, on_gpu: bool, share: float | None, timeout: float) -> Iterator[Engine]:
    with connection.connected(address):
        num_gpus = gpus.share(share) if on_gpu else 0
        fix = "Use a larger cluster, or --device cpu." if on_gpu else "Use a larger cluster, or --engine threads."
        capacity.wait_for([capacity.Need("the policy", {"CPU": 1, "GPU": num_gpus})], fix, timeout)
        yield partial(run_tasks, worker, num_gpus=num_gpus)


def _write_parts(run: Engine, logs: Logs, stage: Stage, folder: Folder, progress: bool) -> tuple[int, int]:
    """Write the parts that earlier runs have not. Gives the number of parts, and of the rows that were new."""
    pieces = cut(logs.sources, stage)
    dealing: list[DealPiece] = []
    scoring: list[Task] = [ScorePiece(folder.part(i), piece) for i, piece in enumerate(pieces or [[]])]
    if stage.needs_episodes and pieces:
        count = stage.partitions(logs.rows, logs.size)
        dealing = [DealPiece(folder.staging / f"{i:05}.dealt", piece, count) for i, piece in enumerate(pieces)]
        dealt = [task.target for task in dealing]
        scoring = [ScoreBucket(folder.part(i), i, dealt) for i in range(count)]
    cuts = [[(rows.position, rows.stop) for rows in piece] for piece in pieces]
    folder.begin(str([len(scoring), cuts, logs.schema.types, stage.options.raw_actions]))

    done = folder.done(len(scoring))
    left = [task for index, task in enumerate(scoring) if index not in done]
    old_rows, new_rows = sum(part.rows for part in done.values()), 0
    bar = tqdm(
        total=logs.rows, initial=old_rows, unit=" rows", unit_scale=True, leave=False, disable=not progress or None
    )
    try:
        with bar:
            for tasks in ([task for task in dealing if left and not task.is_done()], left):
                with closing(run(tasks)) as results:
                    for rows in results:
                        new_rows += rows
                        bar.update(rows)
    except InputError as error:
        if not isinstance(error, ReadFailure):
            folder.abandon()
        raise
    return len(scoring), new_rows


def _publish(stage: LogStage, folder: Folder, count: int, total: int) -> Manifest:
    parts, options = folder.done(count), stage.stage.options
    if len(parts) != count:
        raise OutputError(
            f"only {len(parts)} of {count} parts in {folder.root} can be read back. Check the storage and that no "
            "other job uses the folder, and run the same job again."
        )
    if (rows := sum(part.rows for part in parts.values())) != total:
        folder.abandon()
        raise InputError(f"the input had {total:,} rows, but {rows:,} came out. Did it change meanwhile? Run again.")
    bad_rows = 0
    if options.on_bad_rows == "null":
        for part in parts.values():
            with part.file.open() as stream:
                batches = pq.ParquetFile(stream).iter_batches(columns=stage.stage.added[:1])
                bad_rows += sum(arrays.count_bad(batch[0]) for batch in batches)
    manifest = Manifest(
        **folder.job.model_dump(),
        rows=rows,
        bad_rows=bad_rows,
        columns=stage.no_rows.column_names,
        parts={folder.published(index).name: part.size for index, part in sorted(parts.items())},
    )
    folder.commit(manifest, parts)
    return manifest
