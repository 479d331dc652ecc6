"""A path or URI as a fixed root, and the pattern that picks files below it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from urllib.parse import unquote

from pyarrow.fs import FileType

from rl_preproc.storage import Location

_WILDCARD = re.compile(r"[*?]|\[.+\]")
_QUERY = re.compile(r"\?\w+=.*")
_URI_START = re.compile(r"[^:]+://([^:]*:.*@)?[^/]*/")  # A password may hold wildcards.


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_", "~$")) and "=" not in name


@dataclass(frozen=True)
class Glob:
    """A folder that matches gives all that it holds. So with no `pattern`, this is the root's whole content."""

    root: Location
    pattern: tuple[str, ...] = ()

    @classmethod
    def of(cls, source: object) -> Glob:
        if isinstance(source, os.PathLike) and not hasattr(source, "filesystem"):
            source = os.fspath(source)
        if not isinstance(source, str):
            return cls(Location.of(source))
        fixed, names = _split(source)
        root = Location.of(fixed)
        if not names:
            return cls(root)
        while names and _is_literal(root, names[0]):
            root /= names.pop(0)
        return cls(Location.of(root.path) if root.is_local else root, tuple(names))

    def __str__(self) -> str:
        return f"{'/'.join(self.pattern)} in {self.root}" if self.pattern else str(self.root)

    def names(self, path: str) -> list[str]:
        """The names that lead from the root to the path."""
        return [name for name in path.removeprefix(self.root.path).split("/") if name]

    def remainders(self, path: str) -> set[tuple[str, ...]]:
        """What is left of the pattern below the path, for each way in which it matches so far."""
        patterns = _with_stars_skipped({self.pattern})
        for name in self.names(path):
            patterns = _with_stars_skipped({rest for pattern in patterns for rest in _consume(pattern, name)})
        return patterns

    def matches(self, path: str) -> bool:
        return () in self.remainders(path)


def _split(text: str) -> tuple[str, list[str]]:
    """The path or URI before the first name with a wildcard, and the names from there on."""
    is_uri = "://" in text
    path = _QUERY.sub("", text) if is_uri else text.replace(os.sep, "/")
    query = text[len(path) :]
    start = _URI_START.match(path)
    if is_uri and not start:
        return text, []
    wildcard = _WILDCARD.search(path, start.end() if start else 0)
    if not wildcard:
        return text, []
    cut = path.rfind("/", 0, wildcard.start()) + 1
    pattern = unquote(path[cut:]) if is_uri else path[cut:]
    return path[:cut] + query, [name for name in pattern.split("/") if name]


def _is_literal(folder: Location, name: str) -> bool:
    """Whether the name has no wildcard, or a file or folder is really called so."""
    if not _WILDCARD.search(name):
        return True
    try:
        return bool((folder / name).info().type != FileType.NotFound)
    except OSError:  # Some systems allow no such name. Any other cause fails the listing too.
        return False


def _consume(pattern: tuple[str, ...], name: str) -> list[tuple[str, ...]]:
    """What is left of the pattern after this name, if it matches. As in a shell, a hidden name must be asked for."""
    first = pattern[0] if pattern else "**"
    if _is_hidden(name) and not _is_hidden(first):
        return []
    if first == "**":
        return [pattern]
    return [pattern[1:]] if name == first or fnmatchcase(name, first) else []


def _with_stars_skipped(patterns: set[tuple[str, ...]]) -> set[tuple[str, ...]]:
    """`**` may stand for no folder at all."""
    shorter = {pattern[1:] for pattern in patterns if pattern[:1] == ("**",)}
    return patterns | _with_stars_skipped(shorter) if shorter else patterns
