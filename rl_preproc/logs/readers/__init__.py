"""Users' files as Arrow tables. Each format has a `Source` that is scanned once and then read in pieces."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa
from pyarrow.fs import FileInfo

from rl_preproc.errors import InputError, RLPreprocError
from rl_preproc.logs.readers.numbers import FieldPath, Span, is_number, map_leaf_types
from rl_preproc.storage import Location, hiding_secrets
from rl_preproc.tables.options import ColumnOptions

COMPRESSIONS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
BATCH_BYTES = 2**23


@dataclass(frozen=True)
class ReadOptions:
    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    decimal: str | None = None
    quoting: str | None = None
    recording: bool | None = None

    def __post_init__(self) -> None:
        if self.quoting not in (None, "none", "strict"):
            raise InputError(f"quoting is {self.quoting!r}; expected 'none' or 'strict'.")


@dataclass(frozen=True)
class Stamp:
    """Tells the version of a file that was listed from a later one."""

    file: Location
    marks: tuple[int, ...]

    @classmethod
    def of(cls, file: Location, info: FileInfo) -> Stamp:
        if not info.is_file:
            return cls(file, ())
        if file.is_local:  # A copying tool can set the modification time back, but not this one.
            return cls(file, (info.size, info.mtime_ns, os.stat(file.path).st_ctime_ns))
        # An object store may give finer times in a listing than for one object.
        return cls(file, (info.size, (info.mtime_ns or 0) // 10**9))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Fail after reading if the file has changed, which then also explains any other failure."""
        try:
            yield
        except Exception:
            self._check()
            raise
        self._check()

    def _check(self) -> None:
        if Stamp.of(self.file, self.file.info()).marks != self.marks:
            raise InputError("it changed while the job ran. Wait until it is written, and run the job again.")


class Source:
    """One input file. Building it finds `schema`, `rows` and `size`, its bytes once decoded."""

    is_packed = False  # It is in one of the encodings that only RLlib writes.
    stamp: Stamp

    def __init__(self, file: Location, options: ReadOptions, settings: ColumnOptions) -> None:
        self.file, self.options, self.settings = file, options, settings
        self.schema, self.rows, self.size = pa.schema([]), 0, 0
        self.partition: dict[str, str | None] = {}
        self.spans: dict[FieldPath, Span] = {}  # Of a text file's numbers, but for those that the policy reads.
        ids = (settings.episode_column, settings.agent_column)
        self.numeric = dict.fromkeys(name for name in settings.inputs if name not in ids)  # An ordered set.
        self.inspect()

    def inspect(self) -> None:
        """Set `schema`, `rows` and `size`."""
        raise NotImplementedError

    def retype(self, spans: dict[FieldPath, Span]) -> None:
        """Give each field of numbers the type that holds those of all files."""

        def choose(path: FieldPath, kind: pa.DataType) -> pa.DataType:
            return spans[path].type if path in self.spans and is_number(kind) else kind

        if self.spans:
            self.schema = map_leaf_types(self.schema, choose)

    def read(self, start: int, stop: int, schema: pa.Schema) -> Iterator[pa.Table]:
        """These rows. `schema` is that of all files together, for formats that hold no types."""
        raise NotImplementedError

    def breaks(self) -> list[int]:
        """The rows at which reading can begin for free."""
        return [0]

    def open(self) -> pa.NativeFile:
        compression = COMPRESSIONS.get(self.file.name.lower().rpartition(".")[2])
        return self.file.fs.open_input_stream(self.file.path, compression=compression)

    def scan(self, tables: Iterable[pa.Table]) -> None:
        for table in tables:
            self.schema = pa.unify_schemas([self.schema, table.schema], promote_options="permissive")
            self.rows, self.size = self.rows + len(table), self.size + table.nbytes


def window(tables: Iterable[pa.Table], start: int, stop: int, at: int = 0) -> Iterator[pa.Table]:
    """Rows `start` to `stop` of tables that begin at row `at`."""
    for table in tables:
        if at + len(table) > start:
            yield table.slice(max(start - at, 0), stop - max(start, at))
        at += len(table)
        if at >= stop:
            return


class ReadFailure(InputError):
    """The storage or the machine failed, so the same job may succeed later."""


@contextmanager
def naming_file(file: Location) -> Iterator[None]:
    """Name the file in whatever goes wrong while it is read."""
    try:
        with hiding_secrets():
            yield
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    except RLPreprocError:
        raise
    except Exception as error:
        hint = "Check that the file is whole and in the format that its name says, or pass --format."
        if isinstance(error, UnicodeError) or "UTF8" in str(error):
            hint = "If it is text in another encoding, name that: --encoding cp1252, --encoding utf-16."
        kind = ReadFailure if isinstance(error, OSError | MemoryError) else InputError
        raise kind(f"{file}: cannot be read ({type(error).__name__}: {str(error)[:300]}). {hint}") from error
