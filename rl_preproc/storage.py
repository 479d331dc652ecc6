"""One way to name a file or folder, local or remote."""

from __future__ import annotations

import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import pyarrow as pa
from pyarrow import fs as pafs

from rl_preproc.errors import InputError, OutputError

_USER_INFO = re.compile(r"(?<=://)[^\s/]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]+")
# Path("s3://bucket") keeps one slash. A Windows drive has a single letter.
_COLLAPSED_URI = re.compile(r"([a-z][a-z0-9+]+):[/\\](?![/\\])")
# A parser takes the start of such a password for a port, and its end for the path.
_UNESCAPED_PASSWORD = re.compile(r"(?!hdfs|viewfs)[^:]+://[^/@]*:\d*[/?#][^@=]*@")
_OBJECT_STORE = re.compile(r"\b(s3|gcs|abfs)\b")  # Also inside the name of an fsspec filesystem.
# Options that say where a store is and how to talk to it. Any other may be a secret.
_HARMLESS_OPTION = re.compile(
    r"(endpoint_override|scheme|region|location|project_id|retry_limit_seconds|force_virtual_addressing|allow_\w+"
    r"|tls_(ca_file_path|ca_dir_path|verify_certificates)|(blob|dfs)_storage_authority|enable_tls|credential_kind"
    r"|user|replication|buffer_size|default_block_size)=[^@]*"
)


@contextmanager
def hiding_secrets() -> Iterator[None]:
    """Take user info and queries out of the URLs that a filesystem's error quotes, as Azure's do."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        # In place, so that the error is safe wherever it is chained.
        error.args = tuple(_without_secrets(x) if isinstance(x, str) else x for x in error.args)
        if isinstance(error, OSError) and error.strerror:
            error.strerror = _without_secrets(error.strerror)
        raise


def _without_secrets(message: str) -> str:
    return _QUERY.sub(r"\1", _USER_INFO.sub("", message))


def _open_uri(uri: str) -> tuple[pafs.FileSystem, str]:
    scheme, _, rest = uri.partition("://")
    # A password that was not escaped may hold any character, and a query may hold an @.
    user_info = re.split(r"\?\w+=", rest)[0].rpartition("@")[0]
    address, _, query = rest.removeprefix(f"{user_info}@").partition("?")
    shown = f"{scheme}://{address}"
    if _UNESCAPED_PASSWORD.match(uri):
        raise InputError(f"the password in the URI {shown} has a /, ? or #. Write them as %2F, %3F and %23.")
    try:
        fs, path = pafs.FileSystem.from_uri(uri)
    except (ValueError, OSError, ImportError) as error:
        reason = re.sub(r" at character .*", "", str(error).replace(uri, shown))
    else:
        if "://" in path and (user_info or query):  # fsspec's HTTP paths, which every message would repeat.
            raise InputError(f"the URI {shown} has user info or a query that cannot be kept secret. Download it first.")
        return fs, path
    # Raised out here, since an exception that is being handled stays attached, with the whole URI in it.
    secrets = [*user_info.split(":"), *(pair.split("=", 1)[-1] for pair in query.split("&"))]
    for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
        reason = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", reason)
    raise InputError(
        f"cannot open the URI {shown}: {reason.rstrip('.')}. Expected s3://, gs://, abfs://, hdfs:// or file://, "
        "with special characters percent-encoded."
    )


def _harmless_query(options: list[str]) -> str:
    kept = "&".join(option for option in options if _HARMLESS_OPTION.fullmatch(unquote(option)))
    return f"?{kept}" if kept else ""


@dataclass(frozen=True)
class _PublicUri:
    """What turns a path on a filesystem back into the user's URI, without its secrets."""

    origin: str  # As in s3://bucket.
    origin_path: str  # The start of the filesystem's paths that the origin stands for.
    query: str

    @classmethod
    def of(cls, uri: str, path: str) -> _PublicUri:
        parts = urlsplit(uri)
        user_info, _, host = parts.netloc.rpartition("@")
        user = user_info.partition(":")[0]
        # Azure's user is the account or the container.
        if user and (parts.scheme.startswith("abfs") or user_info == "anonymous"):
            host = f"{user}@{host}"
        origin_path = path.removesuffix(unquote(parts.path).strip("/")).rstrip("/")
        return cls(f"{parts.scheme}://{host}", origin_path, _harmless_query(parts.query.split("&")))

    @classmethod
    def of_filesystem(cls, fs: pafs.FileSystem) -> _PublicUri | None:
        if fs.type_name not in ("s3", "gcs"):
            return None
        (settings,) = fs.__reduce__()[1]  # Arrow shows them nowhere else.
        if not settings.get("endpoint_override"):
            return None
        options = [f"{key}={settings[key]}" for key in ("endpoint_override", "scheme", "region") if settings.get(key)]
        return cls(f"{fs.type_name}:/", "", _harmless_query(options))

    def to(self, path: str) -> str:
        below = quote(path.removeprefix(self.origin_path).lstrip("/"), safe="/=,+")
        return f"{self.origin}/{below}{self.query}"


@dataclass(frozen=True)
class Location:
    """A path on a pyarrow filesystem, with forward slashes on every platform."""

    fs: pafs.FileSystem
    path: str
    uri: _PublicUri | None = None

    @classmethod
    def of(cls, source: object) -> Location:
        """Resolve a path, a URI, or an object with a `path` such as a Ray `Checkpoint`."""
        source = getattr(source, "location", None) or source
        if isinstance(source, Location):
            return source
        if isinstance(source, os.PathLike) and not hasattr(source, "filesystem"):
            source = os.fspath(source)
        if isinstance(source, str) and "://" in source:
            fs, inner_path = _open_uri(source)
            inner_path = inner_path.rstrip("/")
            return cls(fs, inner_path, None if "://" in inner_path else _PublicUri.of(source, inner_path))
        if isinstance(source, str):
            if collapsed := _COLLAPSED_URI.match(source):
                raise InputError(
                    f"a path starts with {collapsed[0]}, like a URI that has lost a slash. Pass a URI as text that "
                    f"starts with {collapsed[1]}://, and not as a pathlib.Path."
                )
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
        return cls(fs, path.removeprefix(f"{fs.type_name}://").rstrip("/"), _PublicUri.of_filesystem(fs))

    def at(self, path: str) -> Location:
        """Another path on the same filesystem."""
        return replace(self, path=path)

    def __truediv__(self, name: str) -> Location:
        return self.at(posixpath.join(self.path, name))

    def __str__(self) -> str:
        """A path or URI that leads here again, given credentials."""
        return self.uri.to(self.path) if self.uri and not self.is_local else self.key

    @property
    def key(self) -> str:
        """The name that manifests store, which is the same however the URI was written."""
        return self.path if self.is_local else f"{self.fs.type_name}://{self.path}"

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Location:
        return self.at(posixpath.dirname(self.path))

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, pafs.LocalFileSystem)

    @property
    def is_object_store(self) -> bool:
        return bool(_OBJECT_STORE.search(self.fs.type_name))

    def holds(self, other: Location) -> bool:
        """Whether `other` is this location or lies below it, by whatever links."""
        if self.fs.type_name != other.fs.type_name:
            return False
        if self.is_local:
            return Path(other.path).resolve().is_relative_to(Path(self.path).resolve())
        return f"{other.path}/".startswith(f"{self.path}/")

    @hiding_secrets()
    def info(self) -> pafs.FileInfo:
        return self.fs.get_file_info(self.path)

    def is_file(self) -> bool:
        return bool(self.info().is_file)

    def is_dir(self) -> bool:
        return bool(self.info().type == pafs.FileType.Directory)

    @hiding_secrets()
    def entries(self, recursive: bool = False) -> list[pafs.FileInfo]:
        """What the folder holds, sorted by path; nothing if it does not exist."""
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        return sorted(self.fs.get_file_info(selector), key=lambda entry: entry.path)

    def folders(self) -> list[Location]:
        return [self / e.base_name for e in self.entries() if e.type == pafs.FileType.Directory]

    @hiding_secrets()
    def read(self) -> bytes:
        with self.fs.open_input_stream(self.path, compression=None) as stream:
            return stream.read()

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The file, for reading at any position."""
        with hiding_secrets(), self.fs.open_input_file(self.path) as stream:
            yield stream

    def free_for(self, ending: str) -> Location:
        """This location, unless a file of another kind lies there, as after swapping two arguments."""
        if self.is_file() and not self.name.lower().endswith(ending):
            raise OutputError(f"{self} exists and is no {ending} file, so it is not replaced. Choose another name.")
        return self

    @contextmanager
    def replacing(self) -> Iterator[pa.NativeFile]:
        """A stream to write to. A reader finds the old content or the new, and never a part.

        On Azure the file is empty while it is uploaded, since Arrow creates it first.
        """
        writing = self._uploading if self.is_object_store else self._drafting
        try:
            with hiding_secrets(), writing() as stream:
                yield stream
        except OSError as error:
            raise OutputError(f"cannot write {self}: {error}. Mend that, and try again.") from error

    @contextmanager
    def _uploading(self) -> Iterator[pa.NativeFile]:
        # Arrow cannot abort an upload: its stream publishes what it has, even after an exception.
        content = pa.BufferOutputStream()
        yield content
        with self.fs.open_output_stream(self.path, compression=None) as stream:
            stream.write(content.getvalue())

    @contextmanager
    def _drafting(self) -> Iterator[pa.NativeFile]:
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}.tmp"
        self.fs.create_dir(self.parent.path, recursive=True)
        try:
            with self.fs.open_output_stream(draft.path, compression=None) as stream:
                yield stream
            draft.move_to(self)
        finally:
            draft.delete()

    def replace(self, content: bytes) -> None:
        with self.replacing() as stream:
            stream.write(content)

    @hiding_secrets()
    def copy_to(self, target: Location) -> None:
        self.fs.copy_file(self.path, target.path)

    @hiding_secrets()
    def move_to(self, target: Location) -> None:
        try:
            self.fs.move(self.path, target.path)
        except NotImplementedError:
            self.copy_to(target)
            self.delete()

    @hiding_secrets()
    def delete(self) -> None:
        """Remove the file or the whole folder, if it is there."""
        kind = self.info().type
        if kind == pafs.FileType.Directory:
            self.fs.delete_dir(self.path)
        elif kind == pafs.FileType.File:
            self.fs.delete_file(self.path)
