"""One way to name a file or folder, local or remote."""

from __future__ import annotations

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyarrow import fs as pafs

from rl_preproc.errors import InputError, OutputError


@dataclass(frozen=True)
class Location:
    """A path on a pyarrow filesystem, with forward slashes on every platform."""

    fs: pafs.FileSystem
    path: str

    @classmethod
    def of(cls, source: object) -> Location:
        """Resolve a path, a URI, or an object with a `path` such as a Ray `Checkpoint`."""
        if isinstance(source, Location):
            return source
        if isinstance(source, os.PathLike) and not hasattr(source, "filesystem"):
            source = os.fspath(source)
        if isinstance(source, str) and "://" in source:
            try:
                fs, path = pafs.FileSystem.from_uri(source)
            except (ValueError, OSError) as error:
                raise InputError(f"cannot open the URI {source.partition('?')[0]}: {error}") from error
            return cls(fs, path.rstrip("/"))
        if isinstance(source, str):
            local = Path(source).expanduser()
            # A linked file keeps its own name, which tells its format.
            local = local.parent.resolve() / local.name if local.is_file() else local.resolve()
            return cls(pafs.LocalFileSystem(), local.as_posix())
        # Algorithm.save returns a result that wraps the checkpoint.
        source = getattr(source, "checkpoint", None) or source
        path, fs = getattr(source, "path", None), getattr(source, "filesystem", None)
        if not isinstance(path, str):
            raise InputError(f"expected a path, a URI or a Ray Checkpoint, but got {type(source).__name__}.")
        return cls.on(fs, path)

    @classmethod
    def on(cls, fs: pafs.FileSystem | None, path: str) -> Location:
        if fs is None or isinstance(fs, pafs.LocalFileSystem):
            return cls.of(path)
        return cls(fs, path.removeprefix(f"{fs.type_name}://").rstrip("/"))

    def __truediv__(self, name: str) -> Location:
        return Location(self.fs, posixpath.join(self.path, name))

    def __str__(self) -> str:
        return self.path if self.is_local else f"{self.fs.type_name}://{self.path}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return Location(self.fs, posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, pafs.LocalFileSystem)

    def info(self) -> pafs.FileInfo:
        return self.fs.get_file_info(self.path)

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_dir(self) -> bool:
        return bool(self.info().type == pafs.FileType.Directory)

    def entries(self, recursive: bool = False) -> list[pafs.FileInfo]:
        """What the folder holds, sorted by path; nothing if it does not exist."""
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.fs.get_file_info(selector), key=lambda entry: entry.path)

    def folders(self) -> list[Location]:
        return [self / e.base_name for e in self.entries() if e.type == pafs.FileType.Directory]

    def read(self) -> bytes:
        with self.fs.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    def free_for(self, ending: str) -> Location:
        """This location, unless a file of another kind lies there, as after swapping two arguments."""
        if self.is_file() and not self.name.lower().endswith(ending):
            raise OutputError(f"{self} exists and is no {ending} file, so it is not replaced. Choose another name.")
        return self

    @contextmanager
    def replacing(self) -> Iterator[Any]:
        """A stream to write to. A reader finds the old content or the new, and never a part."""
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.tmp"
        try:
            self.parent.mkdir()
            try:
                with self.fs.open_output_stream(draft.path, compression=None) as stream:
                    yield stream
                draft.move_to(self)
            finally:
                draft.delete()
        except OSError as error:
            raise OutputError(f"cannot write {self}: {error}. Mend that, and try again.") from error

    def replace(self, content: bytes) -> None:
        with self.replacing() as stream:
            stream.write(content)

    def mkdir(self) -> None:
        self.fs.create_dir(self.path, recursive=True)

    def move_to(self, target: Location) -> None:
        self.fs.move(self.path, target.path)

    def delete(self) -> None:
        """Remove the file or the whole folder, if it is there."""
        if self.is_dir():
            self.fs.delete_dir(self.path)
        elif self.is_file():
            self.fs.delete_file(self.path)
