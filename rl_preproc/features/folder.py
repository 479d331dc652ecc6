"""The output folder: claiming it, resuming in it, and switching it over to a finished result."""

from __future__ import annotations

import hashlib
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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


class Job(pydantic.BaseModel):
    """All that decides a result."""

    policy_fingerprint: str | dict[str, str]
    inputs: list[dict[str, Any]]
    settings: dict[str, Any]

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


def _whole_part(file: Location) -> Part | None:
    with file.open() as stream:
        try:
            return Part(file, pq.read_metadata(stream).num_rows)
        except (pa.ArrowInvalid, OSError):  # A garbled footer is an OSError.
            return None


class Folder:
    def __init__(self, root: Location, job: Job, overwrite: bool) -> None:
        self.root, self.job, self.overwrite, self.id = root, job, overwrite, job.id
        self.staging = root / STAGING / self.id
        self.claim = self.staging / "claim"

    def _names(self) -> dict[str, int]:
        return {entry.base_name: entry.size for entry in self.root.entries()}

    def _manifest(self) -> Manifest | None:
        file = self.root / MANIFEST
        if not file.is_file():
            return None
        try:
            if json.loads(file.read())["format_version"] > FORMAT_VERSION:
                raise OutputError(f"{self.root} was written by a later release. Upgrade rl-preproc.")
            return Manifest.model_validate_json(file.read())
        except (ValueError, KeyError, TypeError) as error:
            raise OutputError(f"{file} is damaged or another program's. Choose another output folder.") from error

    def _difference(self, manifest: Manifest) -> str | None:
        if manifest.policy_fingerprint != self.job.policy_fingerprint:
            return "a different policy"
        for name in self.job.settings | manifest.settings:
            value = self.job.settings.get(name)
            if manifest.settings.get(name) != value:
                return f"different settings ({name} was {manifest.settings.get(name)!r}, and is now {value!r})"
        if manifest.inputs != self.job.inputs:
            old, new = ({file["path"]: file for file in job.inputs} for job in (manifest, self.job))
            path = next(path for path in new | old if old.get(path) != new.get(path))
            return f"different inputs ({path} is new, changed or gone)"
        return None

    def _rivals(self) -> list[Location]:
        return [job for job in (self.root / STAGING).folders() if job.name != self.id and (job / "claim").is_file()]

    def finished(self) -> Manifest | None:
        """This job's result if it is here whole. Raises if the folder holds something that must stay."""
        if self.root.is_file():
            raise OutputError(f"the output {self.root} is a file; pass a folder.")
        manifest, names = self._manifest(), self._names()
        different = manifest and self._difference(manifest)
        if manifest and not different and BARRIER not in names and manifest.parts.items() <= names.items():
            return manifest
        jobs = "|".join([self.id, *(re.escape(rival.name) for rival in self._rivals())])
        own = {MANIFEST, BARRIER, STAGING, *(manifest.parts if manifest else ())}
        foreign = [
            name for name in names if name not in own and name[0] != "." and not re.match(f"part-({jobs})-", name)
        ]
        paths = [entry.path[len(self.root.path) + 1 :] for entry in self.root.entries(recursive=True)]
        if tables := [x for x in paths if x.split("/")[0] in foreign and x.lower().endswith((".parquet", ".pq"))]:
            raise OutputError(
                f"{self.root} holds {tables[0]}, which this job did not write and readers would mix with its result. "
                "Move it away, or choose another folder."
            )
        if self.overwrite:
            return None
        if different:
            found = f"a result from {different}"
        elif self._rivals():
            found = "another job, running or unfinished, with a different policy, input or setting"
        elif foreign and not manifest and not self.claim.is_file():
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
        name = hashlib.sha256(str(self.root).encode()).hexdigest()[:16]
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
        """Claim the folder. Jobs on other machines see the claim, and a job that loses its own stops."""
        digest = hashlib.sha256(plan.encode()).hexdigest().encode()
        if self.claim.is_file() and self.claim.read() != digest:  # Another release cut the rows differently.
            self._remove_parts(self.id)
            self.staging.delete()
        self.root.mkdir()
        if self._manifest() is None:
            (self.root / BARRIER).replace(_BARRIER_TEXT)
        self.claim.replace(digest)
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
        manifest, names = self._manifest(), self._names()
        staged = {entry.base_name for entry in self.staging.entries()}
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
        if not self.claim.is_file() or self._rivals():
            raise OutputError(f"another job has claimed {self.root}. Let one finish, or pass --overwrite.")
        (self.root / BARRIER).replace(_BARRIER_TEXT)
        if old := self._manifest():
            for name in set(old.parts) & set(self._names()) - set(manifest.parts):
                (self.root / name).delete()
            (self.root / MANIFEST).delete()
        for index, part in parts.items():
            if part.file != self.published(index):
                part.file.move_to(self.published(index))
        (self.root / MANIFEST).replace(manifest.model_dump_json(indent=1).encode())
        (self.root / BARRIER).delete()
        self.tidy()

    def tidy(self) -> None:
        if not self._rivals():
            drafts = [name for name in self._names() if name.startswith((f".{MANIFEST}.", f".{BARRIER}."))]
            for name in (*drafts, STAGING):
                (self.root / name).delete()

    def abandon(self) -> None:
        """Drop the work of a job that cannot succeed as it is, so that the mended one finds a free folder."""
        self.tidy()
        if not any(name.startswith("part-") or name == STAGING for name in self._names()):
            (self.root / BARRIER).delete()

    def _remove_parts(self, job_id: str) -> None:
        manifest = self._manifest()
        for name in self._names():
            if name.startswith(f"part-{job_id}-") and not (manifest and name in manifest.parts):
                (self.root / name).delete()
