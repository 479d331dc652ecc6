"""Cut files into pieces of work. They follow from the files and the policy alone, so a rerun finds the same."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from rl_preproc.logs.readers import Source
from rl_preproc.tables.stage import Stage

# A read that begins between two of a file's breaks must first read through the rows before it.
_MOST_CUTS_BETWEEN_BREAKS = 16


@dataclass(frozen=True)
class RowRange:
    source: Source
    start: int
    stop: int
    position: int  # Of its first row, among the rows of all files.

    @property
    def rows(self) -> int:
        return self.stop - self.start


Piece = list[RowRange]


def cut(sources: list[Source], stage: Stage) -> list[Piece]:
    """Pieces that fit in memory, and whose work is long beside a task's overhead yet short enough to share out."""
    is_long_job = sum(source.rows for source in sources) > 64 * stage.task_rows
    wanted_rows = stage.task_rows * (8 if is_long_job else 1)
    if stage.needs_episodes:  # The policy runs later, on groups of episodes.
        wanted_rows = 2**20
    pieces: list[Piece] = []
    filled, position = 1.0, 0
    for source in (source for source in sources if source.rows):
        capacity = min(wanted_rows, stage.block_rows(source.size / source.rows))
        for start, stop in _ranges(source, capacity):
            share = (stop - start) / capacity
            if filled + share / 2 > 1:
                pieces.append([])
                filled = 0
            _extend(pieces[-1], RowRange(source, start, stop, position + start))
            filled += share
        position += source.rows
    return pieces


def _ranges(source: Source, capacity: int) -> Iterator[tuple[int, int]]:
    for first, last in pairwise([*source.breaks(), source.rows]):
        count = min(math.ceil((last - first) / capacity), _MOST_CUTS_BETWEEN_BREAKS)
        if count > 0:
            yield from pairwise(first + (last - first) * i // count for i in range(count + 1))


def _extend(piece: Piece, rows: RowRange) -> None:
    if piece and piece[-1].source is rows.source:
        piece[-1] = replace(piece[-1], stop=rows.stop)
    else:
        piece.append(rows)
