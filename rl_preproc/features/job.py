"""`generate_features`: run what is not yet done, and publish the result."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray
from tqdm import tqdm

from rl_preproc.cluster import capacity, connection
from rl_preproc.cluster.tasks import run_tasks
from rl_preproc.defaults import GPU_SHARE
from rl_preproc.errors import InputError, OutputError
from rl_preproc.features.folder import Folder, Job, Manifest
from rl_preproc.features.plan import Task, plan
from rl_preproc.features.work import Worker, is_dealt
from rl_preproc.logs import recorded
from rl_preproc.logs.files import find_files
from rl_preproc.logs.readers import ReadFailure, ReadOptions, Source, naming_file
from rl_preproc.logs.schemas import common_schema
from rl_preproc.policy.agents import Agents
from rl_preproc.storage import Location
from rl_preproc.tables import arrays
from rl_preproc.tables.columns import ColumnOptions
from rl_preproc.tables.stage import Stage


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
    checkpoint: Any,
    input: Any,
    output: Any,
    *,
    overwrite: bool = False,
    address: str | None = None,
    raw_recording: bool = False,
    num_gpus: float = GPU_SHARE,
    progress: bool = True,
    **options: Any,
) -> Features:
    """Apply a policy to files, and write Parquet with each row exactly once. A rerun resumes.

    Args:
        checkpoint: What `PolicyPreprocessor` takes as its policy.
        input: A file, folder or URI of Parquet, CSV or JSON Lines, or of RLlib's recordings.
        output: The feature folder or its URI.
        overwrite: Replace the result of a different job, once the new one is whole.
        address: The Ray cluster to join. By default a running Ray, `RAY_ADDRESS`, or a local one.
        raw_recording: The RLlib recording holds the env's own observations, unchanged by connectors.
        num_gpus: The share of a GPU that each worker takes, for a policy on "cuda".
        progress: Show a bar on a terminal.
        **options: Those of `PolicyPreprocessor`, and `format`, `encoding`, `delimiter`, `decimal`,
            `quoting` and `recording`.
    """
    began = time.perf_counter()
    settings, reading = _take(ColumnOptions, options), _take(ReadOptions, options)
    root = Location.of(output)
    files = find_files(Location.of(input), root, reading.format)
    policies = Agents(checkpoint, options).routed(by_agent=settings.agent_column is not None)
    prints = {str(agent): policy.fingerprint for agent, policy in policies.items()}
    job = Job(
        policy_fingerprint=policies[None].fingerprint if None in policies else prints,
        inputs=[{"path": str(file.location), "size": file.size, "modified_ns": file.modified_ns} for file in files],
        settings=dataclasses.asdict(settings) | _stored(reading),
    )
    folder, new_rows = Folder(root, job, overwrite), 0
    with folder.locked():
        if manifest := folder.finished():
            folder.tidy()
        else:
            sources = [file.scan(reading, settings) for file in files]
            if not raw_recording:
                recorded.require_raw_observations(policies.values(), sources)
            stage = recorded.with_recorded_actions(Stage.of(policies, settings), sources)
            worker = _checked_worker(stage, sources, folder)
            gpus = num_gpus if any(policy.device != "cpu" for policy in policies.values()) else 0
            manifest, new_rows = _run(worker, sources, folder, address, gpus, progress)
    return Features(
        str(root), manifest.rows, new_rows, manifest.bad_rows, manifest.columns, time.perf_counter() - began
    )


def _take(cls: Callable[..., Any], options: dict[str, Any]) -> Any:
    return cls(**{field.name: options.pop(field.name) for field in dataclasses.fields(cls) if field.name in options})  # type: ignore[arg-type]


def _stored(reading: ReadOptions) -> dict[str, object]:
    """The settings make a job's id, so those that the first release lacked count only when they are given."""
    stored = dataclasses.asdict(reading)
    for name in ("quoting", "recording"):
        if stored[name] is None:
            del stored[name]
    return stored


def _checked_worker(stage: Stage, sources: list[Source], folder: Folder) -> Worker:
    """Whatever the schemas can show to be wrong fails here, before anything is written."""
    sources = [source for source in sources if source.schema]
    for source in sources:
        with naming_file(source.file):
            stage.settings.check_names(list(dict.fromkeys([*source.schema.names, *source.partition])))
    schema = common_schema(sources) if sources else pa.schema(dict.fromkeys(stage.settings.inputs, pa.null()))
    worker = Worker(stage, schema, folder.claim)
    worker.apply(arrays.no_rows(schema))
    return worker


def _run(
    worker: Worker, sources: list[Source], folder: Folder, address: str | None, gpus: float, progress: bool
) -> tuple[Manifest, int]:
    dealing, writing = plan(worker.stage, sources, folder)
    total, new_rows = sum(source.rows for source in sources), 0
    with ExitStack() as stack:
        # Starting Ray takes longer than a job of a few tasks.
        large = total > 2 * worker.stage.task_rows
        on_ray = connection.is_named(address) or (large and connection.starts_on_loopback())
        if on_ray:
            stack.enter_context(connection.connected(address))
            need = capacity.Need("the policy", {"CPU": 1, "GPU": gpus})
            capacity.require([need], "Use a larger cluster" + (", or --device cpu." if gpus else "."), wait=False)

        def run(tasks: list[Task]) -> Iterator[int]:
            if not on_ray:
                return map(worker, tasks)
            return run_tasks(
                worker, tasks, 2 * int(ray.cluster_resources().get("CPU", 0)) + 2, num_cpus=1, num_gpus=gpus
            )

        cuts = [[piece.stop for piece in task.pieces] for task in dealing + writing]
        folder.begin(str([len(writing), cuts, worker.schema.types, worker.stage.settings.raw_actions]))
        done = folder.done(len(writing))
        left = [task for index, task in enumerate(writing) if index not in done]
        initial = sum(part.rows for part in done.values())
        bar = stack.enter_context(
            tqdm(total=total, initial=initial, unit=" rows", unit_scale=True, leave=False, disable=not progress or None)
        )
        try:
            list(run([task for task in dealing if left and not is_dealt(task.target)]))
            for rows in run(left):
                new_rows += rows
                bar.update(rows)
        except InputError as error:
            if not isinstance(error, ReadFailure):
                folder.abandon()
            raise
        return _publish(worker, folder, len(writing), total), new_rows


def _count_bad(output: pa.Array) -> int:
    """A bad row's output is null or NaN throughout, so its first number tells."""
    values = arrays.storage(output)
    if pa.types.is_struct(values.type):
        return _count_bad(values.field(0))
    if arrays.is_list(values.type):
        return _count_bad(pc.list_element(values, 0))
    return int(values.is_null(nan_is_null=True).true_count)


def _publish(worker: Worker, folder: Folder, count: int, total: int) -> Manifest:
    parts, settings = folder.done(count), worker.stage.settings
    if len(parts) != count:
        raise OutputError(
            f"only {len(parts)} of {count} parts in {folder.root} can be read back. Check the storage and that no "
            "other job uses the folder, and run the same job again."
        )
    if (rows := sum(part.rows for part in parts.values())) != total:
        folder.abandon()
        raise InputError(f"the input had {total:,} rows, but {rows:,} came out. Did it change meanwhile? Run again.")
    bad_rows = 0
    if settings.on_bad_rows == "null":
        for part in parts.values():
            with part.file.open() as stream:
                batches = pq.ParquetFile(stream).iter_batches(columns=settings.added[:1])
                bad_rows += sum(_count_bad(batch[0]) for batch in batches)
    manifest = Manifest(
        **folder.job.model_dump(),
        rows=rows,
        bad_rows=bad_rows,
        columns=[*worker.schema.names, *settings.added],
        parts={folder.published(index).name: part.file.info().size for index, part in sorted(parts.items())},
    )
    folder.commit(manifest, parts)
    return manifest
