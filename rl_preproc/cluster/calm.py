"""Keep Ray's running commentary off the console. Its log files, and the warnings that matter, stay as they are."""

from __future__ import annotations

import atexit
import logging
import re
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from ray.data import DataContext

_RAYS_LOGGERS = ("ray", "ray.data", "ray.train", "ray.rllib", "ray.tune")
# Warnings that Ray gives on every run, or about what this package chose.
_ROUTINE = re.compile(
    r"Progress bars (for operators )?disabled|object store is configured to use only|DeprecationWarning"
    r"|Truncating long operator name|Install gputil|on the new API stack!"
    r"|RefBundle with a different schema[\s\S]*_rl_preproc_"
)
# Those that Ray forwards from its own actors, whose logging is out of reach. Without a dashboard, the
# cleaner complains each second.
_ROUTINE_FROM_ACTORS = re.compile(
    r"\(PlacementGroupCleaner pid=|pid=\d+[^)]*\).*(exclude_resources|'PreemptionWatcher'.*max_restarts"
    r"|hostname of the client socket cannot be retrieved)"
)
_FORWARDING_S = 0.2  # Ray looks for new lines in its workers' logs ten times a second.


class _Commentary(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING and not _ROUTINE.search(record.getMessage())


@contextmanager
def calm() -> Iterator[None]:
    """Each use has a filter of its own, so uses may nest, and overlap on several threads."""
    commentary = _Commentary()
    handlers = [handler for name in _RAYS_LOGGERS for handler in logging.getLogger(name).handlers]
    consoles = [handler for handler in handlers if _is_console(handler)]
    for handler in consoles:
        handler.addFilter(commentary)
    try:
        yield
    finally:
        for handler in consoles:
            handler.removeFilter(commentary)


def _is_console(handler: logging.Handler) -> bool:
    return isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler)


class _WithoutRoutineLines:
    """Stands in for stderr. `print` writes a line and then its end."""

    def __init__(self, stream: TextIO) -> None:
        self.stream, self._dropped = stream, False

    def write(self, text: str) -> int:
        ends_dropped_line = self._dropped and text == "\n"
        self._dropped = bool(_ROUTINE_FROM_ACTORS.search(text))
        return len(text) if self._dropped or ends_dropped_line else self.stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)


def _filter_stderr() -> _WithoutRoutineLines:
    sys.stderr = filtered = _WithoutRoutineLines(sys.stderr)
    return filtered


@contextmanager
def calm_actors() -> Iterator[None]:
    """Leave out the routine lines of Ray Train's actors, and let the workers' last lines arrive."""
    filtered = _filter_stderr()
    atexit.unregister(_filter_stderr)
    atexit.register(_filter_stderr)  # Ray holds repeated lines back until the program ends.
    try:
        yield
        time.sleep(_FORWARDING_S)
    finally:
        if sys.stderr is filtered:
            sys.stderr = filtered.stream


def say(line: str) -> None:
    sys.stderr.write(f"rl_preproc: {line}\n")


class CalmExecution:
    """A Ray Data execution callback. It reaches a lazy Dataset whenever, and in whichever process, that runs."""

    def __init__(self) -> None:
        self._began, stack = time.perf_counter(), ExitStack()
        stack.enter_context(calm())
        self._finish = weakref.finalize(self, stack.close)  # Ray also plans Datasets that it never runs.

    def before_execution_starts(self, executor: object) -> None: ...

    def on_execution_step(self, executor: object) -> None: ...

    def after_execution_succeeds(self, executor: object) -> None:
        self._finish()

    def after_execution_fails(self, executor: object, error: Exception) -> None:
        self._finish()


class AnnouncedExecution(CalmExecution):
    def after_execution_succeeds(self, executor: object) -> None:
        super().after_execution_succeeds(executor)
        if not sys.stdout.isatty():  # A terminal has Ray's one bar instead.
            say(f"read the files and applied the policy in {time.perf_counter() - self._began:.1f} s.")


def calm_dataset(context: DataContext, announce: bool) -> None:
    """With `announce` each run of the Dataset shows one line, and otherwise none."""
    others = [cls for cls in context.custom_execution_callback_classes if not issubclass(cls, CalmExecution)]
    context.custom_execution_callback_classes = [*others, AnnouncedExecution if announce else CalmExecution]
    context.enable_operator_progress_bars = False
    context.enable_progress_bars = context.enable_progress_bars and announce
