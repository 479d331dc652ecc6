"""The connection to Ray."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray
import ray.util.client

from rl_preproc.cluster.calm import calm, calm_dataset
from rl_preproc.errors import SchedulingError

_for_the_whole_program = ExitStack()


def is_named(address: str | None = None) -> bool:
    """Whether the user has a cluster in mind."""
    return bool(address or os.environ.get("RAY_ADDRESS") or ray.is_initialized())


def ensure_ray() -> None:
    if not ray.is_initialized():
        ray.init()


def start_ray(**options: object) -> None:
    """Join `RAY_ADDRESS` or start a local Ray, and keep its commentary off the console for the rest of the program.

    Args:
        **options: Those of `ray.init`.
    """
    import ray.data

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    _for_the_whole_program.enter_context(calm())
    if not ray.is_initialized():
        ray.init(**options)
    calm_dataset(ray.data.DataContext.get_current(), announce=False)


def is_client() -> bool:
    """Whether this process is connected through ray://."""
    return bool(ray.util.client.ray.is_connected())


@contextmanager
def _without_stderr() -> Iterator[None]:
    """Ray's C++ core writes start-up notices straight to the file descriptor."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


@contextmanager
def connected(address: str | None = None) -> Iterator[None]:
    """Use the running Ray, join the named cluster, or start a quiet local one and stop it afterwards."""
    if ray.is_initialized():
        yield
        return
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    local = {"include_dashboard": False} if address == "local" else {}
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        with _without_stderr():
            ray.init(address, log_to_driver=False, logging_level="ERROR", **local)
    except (ConnectionError, ValueError) as error:
        raise SchedulingError(f"cannot reach a Ray cluster at {address!r}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()
