"""Users' files as a Ray Datasource whose read tasks are sized for a policy."""

from __future__ import annotations

from functools import partial

import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata

from rl_preproc.logs.logs import Logs, read_piece
from rl_preproc.logs.pieces import Piece, cut
from rl_preproc.tables.columns import POSITION
from rl_preproc.tables.stage import Stage


def read_logs(logs: Logs, stage: Stage) -> ray.data.Dataset:
    """A lazy Dataset of the files' rows, with their positions."""
    pieces = cut(logs.sources, stage)
    return ray.data.read_datasource(LogsDatasource(pieces, logs.schema), override_num_blocks=len(pieces))


class LogsDatasource(ray.data.Datasource):
    def __init__(self, pieces: list[Piece], schema: pa.Schema) -> None:
        super().__init__()
        self._pieces, self._schema = pieces, schema

    def estimate_inmemory_data_size(self) -> int:
        return sum(map(_size, self._pieces))

    def get_read_tasks(self, parallelism: int, *args: object, **kwargs: object) -> list[ray.data.ReadTask]:
        """A task for each piece, whatever the cluster's present size."""
        schema = self._schema.append(pa.field(POSITION, pa.int64()))
        tasks = []
        for piece in self._pieces:
            rows, files = sum(one.rows for one in piece), [str(one.source.file) for one in piece]
            metadata = BlockMetadata(num_rows=rows, size_bytes=_size(piece), exec_stats=None, input_files=files)
            tasks.append(ray.data.ReadTask(partial(read_piece, piece, self._schema), metadata, schema))
        return tasks


def _size(piece: Piece) -> int:
    return sum(one.source.size * one.rows // one.source.rows for one in piece)
