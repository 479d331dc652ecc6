"""Find the input files, and their format."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from rl_preproc.data.columns import Settings
from rl_preproc.errors import InputError
from rl_preproc.features.folder import MANIFEST, STAGING
from rl_preproc.features.readers import COMPRESSIONS, ReadOptions, Source, blamed
from rl_preproc.features.readers.csv_source import CsvSource
from rl_preproc.features.readers.json_lines import JsonSource
from rl_preproc.features.readers.parquet import ParquetSource
from rl_preproc.storage import Location

_SOURCES: dict[str, type[Source]] = {"parquet": ParquetSource, "csv": CsvSource, "jsonl": JsonSource}
_ENDINGS = {"parquet": "parquet", "pq": "parquet", "csv": "csv", "tsv": "csv"} | dict.fromkeys(
    ("jsonl", "ndjson", "json"), "jsonl"
)
_NO_ROWS = re.compile(
    r"^(readme|licen[cs]e|notes?|thumbs\.db|desktop\.ini)(\.txt)?$"
    r"|\.(md|rst|pdf|docx?|html|png|jpe?g|gif|svg|py|ipynb|sh|ya?ml|toml|crc|md5|sha256)$",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class InputFile:
    location: Location
    format: str
    size: int
    modified_ns: int | None
    partition: dict[str, str]

    def scan(self, options: ReadOptions, settings: Settings) -> Source:
        with blamed(self.location):
            source = _SOURCES[self.format](self.location, options, settings)
        source.partition = self.partition
        return source


def _format(name: str) -> str | None:
    stem, _, ending = name.lower().rpartition(".")
    return _ENDINGS.get(stem.rpartition(".")[2] if ending in COMPRESSIONS else ending)


def find_files(root: Location, output: Location, wanted: str | None) -> list[InputFile]:
    if wanted is not None and wanted not in _SOURCES:
        raise InputError(f"format is {wanted!r}; expected one of {list(_SOURCES)}.")
    if (root.path + "/").startswith(output.path + "/") and root.is_local == output.is_local:
        raise InputError(f"the input {root} lies in the output folder; choose an output folder of its own.")
    if root.is_file():
        entries = [(root.info(), wanted or _format(root.name), list[str]())]
    elif root.is_dir():
        entries = [(entry, _format(entry.base_name), folders) for entry, folders in _data_files(root, output)]
    else:
        raise InputError(f"{root} does not exist; pass a file or a folder of Parquet, CSV or JSON Lines.")
    formats = {found for _, found, _ in entries if found}
    if wanted is None and len(formats) > 1:
        raise InputError(f"{root} holds {' and '.join(sorted(formats))} files; choose one kind with --format.")
    # Skipping a file that may hold rows would lose them.
    unknown = [entry for entry, found, _ in entries if not found and not (formats and _NO_ROWS.search(entry.base_name))]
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
    if skipped := [entry.base_name for entry, found, _ in entries if found != taken]:
        logging.getLogger("rl_preproc").warning(
            "Skipping %d files that are not %s: %s", len(skipped), kind, skipped[:5]
        )
    return [
        InputFile(Location(root.fs, entry.path), kind, entry.size, entry.mtime_ns, _partition(folders))
        for entry, found, folders in entries
        if found == taken
    ]


def _data_files(root: Location, output: Location) -> list[tuple[Any, list[str]]]:
    """The files below the root with the folders that lead to each, but for hidden ones and earlier results."""
    listed = [(entry, entry.path[len(root.path) + 1 :].split("/")) for entry in root.entries(recursive=True)]
    if any("_delta_log" in parts for _, parts in listed):
        raise InputError(f"{root} holds a Delta table, whose files include deleted rows. Export it to Parquet first.")
    results = [
        entry.path[: -len(parts[-1])] for entry, parts in listed if parts[1:] and parts[-1] in (MANIFEST, STAGING)
    ]
    return [
        (entry, parts[:-1])
        for entry, parts in listed
        if entry.is_file and not entry.path.startswith((output.path + "/", *results))
        if not any(part.startswith((".", "_", "~$")) and "=" not in part for part in parts)
    ]


def _partition(folders: list[str]) -> dict[str, Any]:
    """Columns that are stored as folder names, as in date=2027-01-01."""
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if "=" in folder)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}
