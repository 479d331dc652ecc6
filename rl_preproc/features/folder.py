"""The output folder: claiming it, resuming in it, and switching it over to a finished result."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic

from rl_preproc.errors import OutputError
from rl_preproc.logs.listing import BARRIER, MANIFEST
from rl_preproc.storage import Location

FORMAT_VERSION = 1
_BARRIER_TEXT = b"This folder is not finished. Run the same rl-preproc command again to finish it.\n"
STAGING = "_unfinished"
_PLAN = "claim"  # In a job's staging folder: a hash of how its rows are cut into parts.


class Job(pydantic.BaseModel):
    """All that decides a result."""

    policy_fingerprint: str | dict[str, str]
    inputs: list[dict[str, str | int | None]]
    settings: dict[str, object]

    @property
    def id(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:12]


class Manifest(Job):
    format_version: int = FORMAT_VERSION
    rows: int
    bad_rows: int
    columns: list[str]
    parts: dict[str, int]  # File names and sizes.


@dataclass(frozen=True)
class Part:
    file: Location
    rows: int
    size: int


def _sizes(folder: Location) -> dict[str, int]:
    """By name. One listing, where asking an object store for a missing file takes three requests."""
    return {entry.base_name: entry.size for entry in folder.entries()}


def _whole_part(file: Location) -> Part | None:
    # Another run of the job may have moved it since it was listed.
    with suppress(FileNotFoundError), file.open() as stream, suppress(pa.ArrowInvalid, OSError):
        return Part(file, pq.read_metadata(stream).num_rows, stream.size())  # A garbled footer is an OSError.
    return None


@dataclass(frozen=True)
class Claim:
    """One run's right to write to the folder. It ends when a later run writes its own token to the file."""

    file: Location
    token: bytes

    def is_held(self) -> bool:
        try:
            return self.file.read() == self.token
        except FileNotFoundError:
            return False

    def require(self) -> None:
        if not self.is_held():
            raise OutputError(
                f"this run's claim is not in {self.file}. Either another job has taken the output folder, or the nodes "
                "share no disk: on a cluster, input and output must be URIs or lie on a shared mount."
            )


class Folder:
    def __init__(self, root: Location, job: Job, overwrite: bool) -> None:
        self.root, self.job, self.overwrite, self.id = root, job, overwrite, job.id
        self.staging = root / STAGING / self.id
        self.claim = Claim(self.staging / "owner", uuid.uuid4().hex.encode())

    def _manifest(self) -> Manifest | None:
        file = self.root / MANIFEST
        if not _sizes(self.root).get(MANIFEST):  # On Azure, an upload that was stopped leaves an empty file.
            return None
        content = file.read()
        try:
            if json.loads(content)["format_version"] > FORMAT_VERSION:
                raise OutputError(f"{self.root} was written by a later release. Upgrade rl-preproc.")
            return Manifest.model_validate_json(content)
        except (ValueError, KeyError, TypeError) as error:
            raise OutputError(f"{file} is damaged or another program's. Choose another output folder.") from error

    def _difference(self, manifest: Manifest) -> str | None:
        if manifest.policy_fingerprint != self.job.policy_fingerprint:
            return "a different policy"
        for name in self.job.settings | manifest.settings:
            value = self.job.settings.get(name)
            if manifest.settings.get(name) != value:
                return f"different settings ({name} was {manifest.settings.get(name)!r}, and is now {value!r})"
        old, new = ({file["path"]: file for file in job.inputs} for job in (manifest, self.job))
        for path in new | old:
            if old.get(path) != new.get(path):
                return f"different inputs ({path} is new, changed or gone)"
        return None if list(old) == list(new) else "the same inputs in another order"

    def _rivals(self) -> list[Location]:
        return [job for job in (self.root / STAGING).folders() if job.name != self.id and _PLAN in _sizes(job)]

    def _foreign(self, manifest: Manifest | None) -> list[str]:
        """The names here that no job wrote. Raises if Parquet files are among or below them."""
        jobs = "|".join([self.id, *(re.escape(rival.name) for rival in self._rivals())])
        own = {MANIFEST, BARRIER, STAGING, *(manifest.parts if manifest else ())}
        foreign = {name for name in _sizes(self.root).keys() - own if not re.match(rf"\.|part-({jobs})-", name)}
        for entry in self.root.entries(recursive=True):
            path = entry.path.removeprefix(f"{self.root.path}/")
            if path.split("/")[0] in foreign and path.lower().endswith((".parquet", ".pq")):
                raise OutputError(
                    f"{self.root} holds {path}, which this job did not write and readers would mix with its result. "
                    "Move it away, or choose another folder."
                )
        return sorted(foreign)

    def finished(self) -> Manifest | None:
        """This job's result if it is here whole. Raises if the folder holds something that must stay."""
        is_file = False
        with suppress(OSError):  # Credentials for out/* may not ask about out itself.
            is_file = self.root.is_file()
        if is_file:
            raise OutputError(f"the output {self.root} is a file; pass a folder.")
        manifest, names = self._manifest(), _sizes(self.root)
        different = manifest and self._difference(manifest)
        if manifest and not different and BARRIER not in names and manifest.parts.items() <= names.items():
            return manifest
        foreign = self._foreign(manifest)
        if self.overwrite:
            return None
        if different:
            found = f"a result from {different}"
        elif self._rivals():
            found = "another job, running or unfinished, with a different policy, input or setting"
        elif foreign and not manifest and _PLAN not in _sizes(self.staging):
            found = f"other files, such as {foreign[0]}"
        else:
            return None
        raise OutputError(
            f"{self.root} holds {found}. Choose another folder, or pass --overwrite, which replaces only what "
            "rl-preproc wrote."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out other jobs on this machine. The system frees the lock when a process is killed."""
        name = hashlib.sha256(self.root.key.encode()).hexdigest()[:16]
        try:
            with filelock.FileLock(Path(tempfile.gettempdir(), f"rl-preproc-{name}.lock"), timeout=0, mode=0o666):
                yield
        except filelock.Timeout as error:
            raise OutputError(
                f"another job is writing to {self.root}. Wait for it, or choose another folder."
            ) from error
        except OSError as error:
            raise OutputError(
                f"cannot write to {self.root}: {error}. Mend that, and run the same job again."
            ) from error

    def begin(self, plan: str) -> None:
        """Claim the folder. An earlier run of this job, alive or not, loses its claim and leaves its parts."""
        digest = hashlib.sha256(plan.encode()).hexdigest().encode()
        plan_file = self.staging / _PLAN
        earlier = plan_file.read() if _PLAN in _sizes(self.staging) else None
        if earlier not in (None, digest):  # Another release cut the rows differently.
            self._remove_parts(self.id)
            self.staging.delete()
        if self._manifest() is None:
            (self.root / BARRIER).replace(_BARRIER_TEXT)
        if earlier != digest:
            plan_file.replace(digest)
        self.claim.file.replace(self.claim.token)
        if self.overwrite:
            for rival in self._rivals():
                self._remove_parts(rival.name)
                rival.delete()

    def part(self, index: int) -> Location:
        return self.staging / f"{index:05}.part"

    def published(self, index: int) -> Location:
        return self.root / f"part-{self.id}-{index:05}.parquet"

    def done(self, count: int) -> dict[int, Part]:
        """The parts that are whole, wherever they lie. A crash of the machine can leave one cut short."""
        manifest, names = self._manifest(), _sizes(self.root)
        staged = _sizes(self.staging)
        sizes = names | (manifest.parts if manifest else {})
        found = {}
        for index in range(count):
            part = _whole_part(self.part(index)) if self.part(index).name in staged else None
            name = self.published(index).name
            if part is None and name in names and names[name] == sizes[name]:
                part = _whole_part(self.published(index))
            if part:
                found[index] = part
        return found

    def commit(self, manifest: Manifest, parts: dict[int, Part]) -> None:
        """Readers fail while the parts change over, and a rerun picks up wherever this stops."""
        self.claim.require()
        if self._rivals():
            raise OutputError(f"another job has claimed {self.root}. Let one finish, or pass --overwrite.")
        (self.root / BARRIER).replace(_BARRIER_TEXT)
        if old := self._manifest():
            for name in (old.parts.keys() - manifest.parts.keys()) & _sizes(self.root).keys():
                (self.root / name).delete()
            (self.root / MANIFEST).delete()
        # An object store copies on its own side, and `tidy` then deletes all the staged parts in one request.
        publish = Location.copy_to if self.root.is_object_store else Location.move_to
        for index, part in parts.items():
            if part.file != self.published(index):
                publish(part.file, self.published(index))
        self.claim.require()  # Publishing can take minutes.
        (self.root / MANIFEST).replace(manifest.model_dump_json(indent=1).encode())
        (self.root / BARRIER).delete()
        self.tidy()

    def tidy(self) -> None:
        if self._rivals():
            return
        for name in _sizes(self.root):
            if name == STAGING or name.startswith((f".{MANIFEST}.", f".{BARRIER}.")):
                (self.root / name).delete()

    def abandon(self) -> None:
        """Drop the work of a job that cannot succeed as it is, so that the mended one finds a free folder."""
        if not self.claim.is_held():  # The work is now a later run's.
            return
        self.tidy()
        if not any(name.startswith("part-") or name == STAGING for name in _sizes(self.root)):
            (self.root / BARRIER).delete()

    def _remove_parts(self, job_id: str) -> None:
        manifest = self._manifest()
        for name in _sizes(self.root):
            if name.startswith(f"part-{job_id}-") and not (manifest and name in manifest.parts):
                (self.root / name).delete()
