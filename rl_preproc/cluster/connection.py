"""A Ray for the length of one job."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from rl_preproc.errors import SchedulingError


def is_named(address: str | None = None) -> bool:
    """Whether the user has a cluster in mind."""
    return bool(address or os.environ.get("RAY_ADDRESS") or ray.is_initialized())


def starts_on_loopback() -> bool:
    """Whether a Ray started now would stay off the network. No argument of ray.init can make it so."""
    return os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "1" if sys.platform == "linux" else "0") == "0"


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
