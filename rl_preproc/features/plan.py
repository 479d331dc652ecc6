"""Cut a feature job into tasks. They follow from the files and the policy alone, so a rerun finds the same."""

from __future__ import annotations

from dataclasses import dataclass

from rl_preproc.features.folder import Folder
from rl_preproc.logs.readers import Source
from rl_preproc.storage import Location
from rl_preproc.tables.stage import Stage

_UNIT_BYTES = 2**27
_DEALT_ROWS = 2**20
_MOST_BUCKETS = 256
# Each piece that begins inside a stretch must read through the rows before it.
_PIECES_IN_A_STRETCH = 16


@dataclass(frozen=True)
class Piece:
    source: Source
    start: int
    stop: int
    position: int  # Of its first row, among the rows of all files.


@dataclass(frozen=True)
class Task:
    target: Location
    pieces: list[Piece]
    # A policy with memory needs whole episodes. Its rows are first dealt into buckets, and then each
    # bucket is gathered from all those files.
    deal_into: int = 0
    gather: tuple[int, list[Location]] | None = None


def plan(stage: Stage, sources: list[Source], folder: Folder) -> tuple[list[Task], list[Task]]:
    """The tasks that deal episodes into buckets, and those that each write a part."""
    rows, size = sum(source.rows for source in sources), sum(source.size for source in sources)
    # Large enough that the files are not tiny, and small enough that a short job uses every core.
    unit_rows = stage.task_rows * (4 if rows > 64 * stage.task_rows else 1)
    if not stage.has_memory or not rows:
        return [], [Task(folder.part(i), unit) for i, unit in enumerate(_cut(sources, unit_rows) or [[]])]
    count = max(-(-size // _UNIT_BYTES), min(-(-rows // (4 * stage.task_rows)), _MOST_BUCKETS))
    units = _cut(sources, _DEALT_ROWS)
    dealing = [Task(folder.staging / f"{i:05}.dealt", unit, deal_into=count) for i, unit in enumerate(units)]
    dealt = [task.target for task in dealing]
    return dealing, [Task(folder.part(i), [], gather=(i, dealt)) for i in range(count)]


def _cut(sources: list[Source], rows: int) -> list[list[Piece]]:
    """Units of about `rows` rows and bounded size."""
    units: list[list[Piece]] = []
    load, position = 1.0, 0
    for source in (source for source in sources if source.rows):
        capacity = max(1, min(rows, _UNIT_BYTES * source.rows // max(source.size, 1)))
        breaks = source.breaks()
        for first, last in zip(breaks, [*breaks[1:], source.rows]):
            count = min(-(-(last - first) // capacity), _PIECES_IN_A_STRETCH)
            for i in range(count):
                start, stop = first + (last - first) * i // count, first + (last - first) * (i + 1) // count
                piece = Piece(source, start, stop, position)
                position += stop - start
                if (load := load + (piece.stop - piece.start) / capacity) > 1:
                    units.append([])
                    load = (piece.stop - piece.start) / capacity
                units[-1].append(piece)
    return units
