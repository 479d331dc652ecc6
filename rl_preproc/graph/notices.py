"""RLlib logs notices about its own internals while it builds a module, which users cannot act on."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_RLLIB_LOGGERS = ("ray.rllib", "ray._common.deprecation")


@contextmanager
def without_rllib_notices() -> Iterator[None]:
    """Drop what RLlib logs from this thread, short of errors."""
    builder = threading.get_ident()

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or threading.get_ident() != builder

    with ExitStack() as stack:
        # A logger's filter does not see its children's records, so each needs its own.
        for name, logger in logging.root.manager.loggerDict.copy().items():
            if name.startswith(_RLLIB_LOGGERS) and isinstance(logger, logging.Logger):
                logger.addFilter(is_kept)
                stack.callback(logger.removeFilter, is_kept)
        yield
