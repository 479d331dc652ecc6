"""The files that hold the rows of a folder or a glob, each of them once."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from pyarrow.fs import FileInfo, FileType

from rl_preproc.errors import InputError
from rl_preproc.logs.globs import Glob
from rl_preproc.storage import Location

# What marks a feature folder. The barrier is not Parquet despite its name, so that readers of an unfinished one fail.
MANIFEST = "_manifest.json"
BARRIER = "UNFINISHED.parquet"
NO_ROWS = re.compile(
    r"^(readme|licen[cs]e|notes?|thumbs\.db|desktop\.ini)(\.txt)?$"
    r"|\.(md|rst|pdf|docx?|html|png|jpe?g|gif|svg|py|ipynb|sh|ya?ml|toml|crc|md5|sha256)$",
    re.IGNORECASE,
)
# Their files include rows that were since changed or deleted, and only the table's log says which.
_VERSIONED_TABLES = {
    "a Delta": re.compile(r"/_delta_log(/|$)"),
    "a Hudi": re.compile(r"/\.hoodie(/|$|_partition_metadata)"),
    "an Iceberg": re.compile(r"/metadata/[^/]+\.metadata\.json(\.gz)?$"),
}


def list_files(glob: Glob, output: Location | None) -> list[FileInfo]:
    """The files that match, by path, but for second names of one file and for features that were made from them."""
    root = glob.root
    try:
        if root.is_local:
            entries = root.fs.get_file_info([path.as_posix() for path in _walk_local(Path(root.path), glob, [])])
        else:
            entries = list(_walk_remote(root, glob))
    except OSError as error:
        raise InputError(f"cannot list {root}: {error}. Mend that, or pass a folder that can be read.") from error
    entries.sort(key=lambda entry: entry.path)
    files = [entry for entry in entries if entry.is_file and glob.matches(entry.path)]
    _refuse_versioned_tables(glob, entries, files)
    if root.is_local:
        files = _once_each(glob, files)
    if output:
        files = _outside_output(root, files, output)
    return _without_own_features(glob, entries, files)


def _is_worth_listing(folder: str, glob: Glob) -> bool:
    return bool(glob.remainders(folder)) or folder.endswith("/metadata")  # Iceberg's mark lies there.


def _walk_remote(folder: Location, glob: Glob) -> Iterator[FileInfo]:
    """A level at a time while the pattern narrows the search, since a bucket may be huge."""
    takes_any_depth = any(not rest or rest[0] == "**" for rest in glob.remainders(folder.path))
    for entry in folder.entries(recursive=takes_any_depth):
        yield entry
        if not takes_any_depth and entry.type == FileType.Directory and _is_worth_listing(entry.path, glob):
            yield from _walk_remote(folder.at(entry.path), glob)


def _walk_local(folder: Path, glob: Glob, above: list[Path]) -> Iterator[Path]:
    """Arrow's own listing goes round in loops of links, and leaves out a link that leads nowhere."""
    above = [*above, folder.resolve()]
    for path in folder.iterdir():
        if not _is_worth_listing(path.as_posix(), glob) or path.is_file():
            yield path
        elif path.is_dir():
            target = path.resolve()
            leads_back = any(one.is_relative_to(target) for one in above)
            if not leads_back:
                yield from _walk_local(path, glob, above)
        elif path.is_symlink():
            raise InputError(
                f"{path} is a link to {os.readlink(path)}, which cannot be found, so rows may be missing. "
                "Restore what it points to, or remove the link."
            )
        else:
            raise InputError(f"{path} is neither a file nor a folder. Save its rows in a file, or move it away.")


def _once_each(glob: Glob, files: list[FileInfo]) -> list[FileInfo]:
    """Of a file's names, keep its own, or else the one whose folders give the most columns."""
    real = {entry.path: Path(entry.path).resolve() for entry in files}
    real_root = Path(glob.root.path).resolve()

    def rank(entry: FileInfo) -> tuple[bool, int]:
        is_link = real[entry.path] != real_root.joinpath(*glob.names(entry.path))
        return is_link, -entry.path.count("=")

    chosen: dict[Path, str] = {}
    for entry in sorted(files, key=rank):
        chosen.setdefault(real[entry.path], entry.path)
    return [entry for entry in files if chosen[real[entry.path]] == entry.path]


def _refuse_versioned_tables(glob: Glob, entries: list[FileInfo], files: list[FileInfo]) -> None:
    folder = glob.root
    found = [entry.path.removeprefix(folder.path) for entry in entries]
    # The input may be a table's partition, or Iceberg's data folder.
    while "=" in folder.name or folder.name == "data":
        folder = folder.parent
        try:
            found += [f"/{name}" for name in ("_delta_log", ".hoodie") if (folder / name).is_dir()]
            found += [f"/metadata/{entry.base_name}" for entry in (folder / "metadata").entries()]
        except OSError:  # The right to read may end at the input.
            break
    for kind, mark in _VERSIONED_TABLES.items():
        marks = filter(None, map(mark.search, found))
        tables = tuple({f"{glob.root.path}{match.string[: match.start()]}/" for match in marks})
        if any(entry.path.startswith(tables) for entry in files):
            raise InputError(
                f"{glob} holds files of {kind} table, which include changed and deleted rows. Export the table to "
                "Parquet first."
            )


def _outside_output(root: Location, files: list[FileInfo], output: Location) -> list[FileInfo]:
    inside = {entry.path for entry in files if output.holds(root.at(entry.path))}
    if inside and not (output / MANIFEST).is_file() and not (output / BARRIER).is_file():
        raise InputError(f"the input {min(inside)} lies in the output folder; choose an output folder of its own.")
    return [entry for entry in files if entry.path not in inside]


def _without_own_features(glob: Glob, entries: list[FileInfo], files: list[FileInfo]) -> list[FileInfo]:
    """Features of the root's own rows would double them. Other feature folders are the input, if nothing else is."""
    root = glob.root
    manifests = [root.at(entry.path) for entry in entries if entry.base_name == MANIFEST]
    sources = {file.parent.path: _feature_sources(file) for file in manifests if file.parent.path != root.path}
    finished = {folder: inputs for folder, inputs in sources.items() if inputs is not None}
    barred = {posixpath.dirname(entry.path) for entry in entries if entry.base_name == BARRIER}
    unfinished = sorted(barred & {posixpath.dirname(entry.path) for entry in files})
    plain = _outside(files, [*finished, *unfinished])
    has_logs = any(not NO_ROWS.search(entry.base_name) for entry in plain)
    if unfinished and not has_logs:
        raise InputError(f"{unfinished[0]} is an unfinished feature folder. Run its job again, or move it away.")
    # Names and sizes still match when the root has been moved.
    here = {(entry.base_name, entry.size) for entry in plain}
    skipped = set(unfinished)
    for folder, inputs in finished.items():
        made_from_root = not glob.pattern and any(path.startswith(f"{root.key}/") for path, _ in inputs)
        if made_from_root or any((posixpath.basename(path), size) in here for path, size in inputs):
            skipped.add(folder)
        elif has_logs and any(entry.path.startswith(f"{folder}/") for entry in files):
            raise InputError(
                f"{glob} holds other files beside {folder}, a feature folder that was not made from them. Pass one "
                "or the other as the input, or start that folder's name with _ to leave it out."
            )
    return _outside(files, list(skipped))


def _outside(files: list[FileInfo], folders: list[str]) -> list[FileInfo]:
    prefixes = tuple(f"{folder}/" for folder in folders)
    return [entry for entry in files if not entry.path.startswith(prefixes)]


def _feature_sources(manifest: Location) -> list[tuple[str, int]] | None:
    """The path and size of each input of a feature folder, or None if the manifest is another program's."""
    try:
        content = json.loads(manifest.read()) if manifest.is_file() else {}
        inputs = [(file["path"], file["size"]) for file in content["inputs"]]
    except (ValueError, KeyError, TypeError):
        return None
    return inputs if "policy_fingerprint" in content else None
