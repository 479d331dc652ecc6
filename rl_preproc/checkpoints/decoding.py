"""RLlib's encodings of files, arrays and settings, decoded without running anything."""

from __future__ import annotations

import base64
import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack
import numpy as np

from rl_preproc.checkpoints import inert, limits
from rl_preproc.checkpoints.inert import Record
from rl_preproc.errors import CheckpointError, RLPreprocError
from rl_preproc.storage import Location

# Ray 2.40 gave the ending .pt to a plain pickle.
_ENDINGS = (".pkl", ".pt", ".msgpack", ".msgpck")


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Report whatever goes wrong while foreign data is taken apart as a damaged checkpoint."""
    try:
        yield
    except RLPreprocError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"cannot read {what}: it is cut short, damaged or not as RLlib writes it "
            f"({type(error).__name__}: {str(error)[:200]}). Copy or save the checkpoint again."
        ) from error


def find(folder: Location, stem: str) -> Location | None:
    return next((file for ending in _ENDINGS if (file := folder / (stem + ending)).is_file()), None)


def read_bytes(file: Location) -> bytes:
    if not file.is_file():
        raise CheckpointError(f"{file} is missing. Copy the whole checkpoint folder.")
    limits.require(file.info().size, limits.FILE_BYTES, f"the size of {file} in bytes")
    content = file.read()
    if content.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{file} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return content


def load(folder: Location, stem: str) -> Any:
    """The content of the pickle or msgpack file of this name."""
    return load_file(find(folder, stem) or folder / f"{stem}.pkl")


def load_file(file: Location) -> Any:
    with reading(file):
        content = read_bytes(file)
        return unpack_msgpack(content) if ".msgp" in file.name else inert.loads(content)


def unpack_msgpack(content: bytes) -> Any:
    return msgpack.unpackb(content, object_hook=_msgpack_array, strict_map_key=False)


def _msgpack_array(value: dict[bytes, Any]) -> object:
    # msgpack-numpy's own hook unpickles object arrays.
    if b"nd" not in value:
        return value
    if value.get(b"kind"):
        return Record("numpy.ndarray of objects")
    array = np.frombuffer(value[b"data"], inert.numeric_dtype(value[b"type"]))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]


def array(value: object) -> np.ndarray:
    """An array as it is, or from the base64 text of a compressed .npy file."""
    if not isinstance(value, str):
        if not isinstance(value, np.ndarray | np.generic):
            raise TypeError(f"expected a numeric array, found {type(value).__name__}")
        return np.asarray(value)
    content = zlib.decompressobj().decompress(base64.b64decode(value), limits.DECOMPRESSED_BYTES + 1)
    limits.require(len(content), limits.DECOMPRESSED_BYTES, "the size of a decompressed array in bytes")
    return np.load(io.BytesIO(content), allow_pickle=False)


def fields(value: Any) -> dict[str, Any]:
    """A config's attributes, whether it was saved as a dict or as an object."""
    attributes = value.state if isinstance(value, Record) else value
    return dict(attributes or {})


def to_json_types(settings: object) -> Any:
    """A bounded copy of `settings` in JSON's types. An object becomes its name in angle brackets."""
    seen = itertools.count()

    def copy(value: object, depth: int) -> object:
        limits.require(depth, limits.NESTING, "the nesting of a setting")
        limits.require(next(seen), limits.SETTING_VALUES, "the number of values in a setting")
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, dict):
            return {k: copy(v, depth + 1) for k, v in value.items() if isinstance(k, str)}
        if isinstance(value, list | tuple):
            return [copy(part, depth + 1) for part in value]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        return f"<{value.label if isinstance(value, Record) else type(value).__name__}>"

    return copy(settings, 0)
