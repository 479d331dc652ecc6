"""Find the input files, and their format."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from pyarrow.fs import FileInfo, FileType

from rl_preproc.checkpoints.sources import PathOrURI
from rl_preproc.errors import InputError
from rl_preproc.logs import listing
from rl_preproc.logs.globs import Glob
from rl_preproc.logs.readers import COMPRESSIONS, ReadOptions, Source, Stamp, naming_file
from rl_preproc.logs.readers.csv_source import CsvSource
from rl_preproc.logs.readers.json_lines import JsonSource
from rl_preproc.logs.readers.parquet import ParquetSource
from rl_preproc.storage import Location
from rl_preproc.tables.options import ColumnOptions

_log = logging.getLogger("rl_preproc")
Paths = PathOrURI | Sequence[PathOrURI]

_SOURCES: dict[str, type[Source]] = {"parquet": ParquetSource, "csv": CsvSource, "jsonl": JsonSource}
_ENDINGS = {
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
}


@dataclass(frozen=True)
class InputFile:
    location: Location
    format: str
    size: int
    modified_ns: int | None
    stamp: Stamp
    partition: dict[str, str | None]

    def scan(self, options: ReadOptions, settings: ColumnOptions) -> Source:
        with naming_file(self.location), self.stamp.unchanged():
            source = _SOURCES[self.format](self.location, options, settings)
        source.partition, source.stamp = self.partition, self.stamp
        return source


def _format(name: str) -> str | None:
    stem, _, ending = name.lower().rpartition(".")
    return _ENDINGS.get(stem.rpartition(".")[2] if ending in COMPRESSIONS else ending)


def find_files(paths: Paths, format: str | None, output: Location | None = None) -> list[InputFile]:
    """Each file once: in the order of `paths`, and by path within a folder or a glob.

    Args:
        paths: A file, folder, glob or URI, or a list or tuple of them.
        format: The kind of file to read. By default the files' endings must agree on one.
        output: A feature folder, whose files are no input.
    """
    if format is not None and format not in _SOURCES:
        raise InputError(f"format is {format!r}; expected one of {list(_SOURCES)}.")
    listed = paths if isinstance(paths, list | tuple) else [paths]
    if not listed:
        raise InputError("the list of inputs is empty; pass at least one file, folder, glob or URI.")
    files: dict[str, InputFile] = {}
    for path in listed:
        for file in _files_of(Glob.of(path), format, output):
            name = str(Path(file.location.path).resolve() if file.location.is_local else file.location)
            if name not in files or len(file.partition) > len(files[name].partition):
                files[name] = file
    _require_one_format({file.format for file in files.values()}, "the list of inputs", "read each kind by itself")
    return list(files.values())


def _files_of(glob: Glob, wanted: str | None, output: Location | None) -> list[InputFile]:
    root = glob.root
    if output and output.holds(root):
        raise InputError(f"the input {root} lies in the output folder; choose an output folder of its own.")
    info = root.info()
    if info.is_file and not glob.pattern:
        entries = [(info, wanted or _format(root.name))]
    elif info.type == FileType.Directory:
        entries = [(entry, _format(entry.base_name)) for entry in listing.list_files(glob, output)]
    else:
        raise InputError(f"{root} does not exist; pass a file or a folder of Parquet, CSV or JSON Lines.")
    formats = {found for _, found in entries if found}
    if wanted is None:
        _require_one_format(formats, str(glob), "choose one kind with --format")
        _refuse_unknown([entry for entry, found in entries if not found], formats)
    kind = wanted or next(iter(formats), "")
    taken = kind if kind in formats else None  # With --format, files with no known ending count too.
    chosen = [entry for entry, found in entries if found == taken]
    if not chosen:
        raise InputError(
            f"{glob} {'matches' if glob.pattern else 'holds'} no {wanted or 'Parquet, CSV or JSON Lines'} files to "
            "read. Names that start with _ or . do not count, nor do features that were made from this folder. Check "
            "the path, and --format."
        )
    if skipped := [entry.base_name for entry, found in entries if found != taken]:
        _log.warning("Skipping %d files that are not %s: %s", len(skipped), kind, skipped[:5])
    files = []
    for entry in chosen:
        file, partition = root.at(entry.path), _partition(glob.names(entry.path)[:-1])
        files.append(InputFile(file, kind, entry.size, entry.mtime_ns, Stamp.of(file, entry), partition))
    return files


def _require_one_format(formats: set[str], where: str, fix: str) -> None:
    if len(formats) > 1:
        raise InputError(f"{where} holds {' and '.join(sorted(formats))} files; {fix}.")


def _refuse_unknown(unknown: list[FileInfo], formats: set[str]) -> None:
    """Skipping a file that may hold rows would lose them."""
    fix = "Convert it, or pass --format"
    if formats:
        unknown = [entry for entry in unknown if not listing.NO_ROWS.search(entry.base_name)]
        fix = f"Convert or move it, or pass --format {min(formats)} to skip it"
    if unknown:
        raise InputError(
            f"cannot tell the format of {unknown[0].path}. Expected .parquet, .csv, .tsv, .jsonl or .json, the "
            f"text ones also as {', '.join('.' + x for x in COMPRESSIONS)}. {fix}."
        )


def _partition(folders: list[str]) -> dict[str, str | None]:
    """Columns that are stored as folder names, as in date=2027-01-01."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
