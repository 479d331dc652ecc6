"""Find the input files, and their format."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from urllib.parse import unquote

from rl_preproc.errors import InputError
from rl_preproc.logs import listing
from rl_preproc.logs.readers import COMPRESSIONS, ReadOptions, Source, Stamp, naming_file
from rl_preproc.logs.readers.csv_source import CsvSource
from rl_preproc.logs.readers.json_lines import JsonSource
from rl_preproc.logs.readers.parquet import ParquetSource
from rl_preproc.storage import Location
from rl_preproc.tables.options import ColumnOptions

_SOURCES: dict[str, type[Source]] = {"parquet": ParquetSource, "csv": CsvSource, "jsonl": JsonSource}
_ENDINGS = {"parquet": "parquet", "pq": "parquet", "csv": "csv", "tsv": "csv"} | dict.fromkeys(
    ("jsonl", "ndjson", "json"), "jsonl"
)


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


def find_files(root: Location, output: Location, wanted: str | None) -> list[InputFile]:
    if wanted is not None and wanted not in _SOURCES:
        raise InputError(f"format is {wanted!r}; expected one of {list(_SOURCES)}.")
    if output.holds(root):
        raise InputError(f"the input {root} lies in the output folder; choose an output folder of its own.")
    if root.is_file():
        entries = [(root.info(), wanted or _format(root.name), list[str]())]
    elif root.is_dir():
        listed = listing.list_files(root, output)
        entries = [(entry, _format(entry.base_name), listing.parts(root, entry)[:-1]) for entry in listed]
    else:
        raise InputError(f"{root} does not exist; pass a file or a folder of Parquet, CSV or JSON Lines.")
    formats = {found for _, found, _ in entries if found}
    if wanted is None and len(formats) > 1:
        raise InputError(f"{root} holds {' and '.join(sorted(formats))} files; choose one kind with --format.")
    # Skipping a file that may hold rows would lose them.
    unknown = [entry for entry, found, _ in entries if not found]
    if formats:
        unknown = [entry for entry in unknown if not listing.NO_ROWS.search(entry.base_name)]
    if wanted is None and unknown:
        fix = (
            f"Convert or move it, or pass --format {min(formats)} to skip it"
            if formats
            else "Convert it, or pass --format"
        )
        raise InputError(
            f"cannot tell the format of {unknown[0].path}. Expected .parquet, .csv, .tsv, .jsonl or .json, the "
            f"text ones also as {', '.join('.' + x for x in COMPRESSIONS)}. {fix}."
        )
    kind = wanted or next(iter(formats), "")
    taken = kind if kind in formats else None  # With --format, files with no known ending count too.
    if not any(found == taken for _, found, _ in entries):
        raise InputError(
            f"{root} holds no {wanted or 'Parquet, CSV or JSON Lines'} files to read. Names that start with _ or . "
            "do not count, nor do features that were made from this folder. Check the path, and --format."
        )
    if skipped := [entry.base_name for entry, found, _ in entries if found != taken]:
        logging.getLogger("rl_preproc").warning(
            "Skipping %d files that are not %s: %s", len(skipped), kind, skipped[:5]
        )
    files = []
    for entry, found, folders in entries:
        if found == taken:
            file = Location(root.fs, entry.path)
            files.append(InputFile(file, kind, entry.size, entry.mtime_ns, Stamp.of(file, entry), _partition(folders)))
    return files


def _partition(folders: list[str]) -> dict[str, str | None]:
    """Columns that are stored as folder names, as in date=2027-01-01."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
