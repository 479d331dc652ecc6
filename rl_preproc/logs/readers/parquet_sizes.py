"""Estimate a Parquet file's decoded size, which its footer does not give: a dictionary can hide any amount of text."""

from __future__ import annotations

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rl_preproc.logs.readers import BATCH_BYTES

# A narrower value takes four bytes too while it is decoded, and a text's offset as many.
_VALUE_BYTES = {"INT64": 8, "INT96": 8, "DOUBLE": 8}
_SAMPLE_ROWS = 2**16
_SAMPLE_ROWS_IN_FULL = 2**8
_MOST_SAMPLES = 32


def row_bytes(stream: pa.NativeFile, metadata: pq.FileMetaData) -> tuple[float, float]:
    """The bytes of a decoded row: on average, and where rows seem largest."""
    columns = list(metadata.schema)
    widths = [_VALUE_BYTES.get(column.physical_type, max(column.length, 4)) for column in columns]
    texts = [index for index, column in enumerate(columns) if column.physical_type == "BYTE_ARRAY"]
    filled = [index for index in range(metadata.num_row_groups) if metadata.row_group(index).num_rows]
    groups = [metadata.row_group(index) for index in filled]
    if not groups:
        return 1, 1
    rows = np.array([group.num_rows for group in groups])
    fixed = np.array([sum(width * group.column(i).num_values for i, width in enumerate(widths)) for group in groups])
    stored = np.array([sum(group.column(i).total_uncompressed_size for i in texts) for group in groups])
    text, most_text = stored / rows, 0.0
    if texts:
        sampled = sorted({0, len(groups) // 2, len(groups) - 1, int(stored.argmax())})
        samples = [_sample_text(stream, metadata, filled[i], texts) for i in sampled]
        means = np.array([sizes.sum() / counts.sum() for sizes, counts in samples])
        most_text = max((sizes / counts).max() for sizes, counts in samples)
        hidden = np.maximum(means - text[sampled], 0)
        text += np.interp(np.arange(len(groups)), sampled, hidden)
    mean = (fixed + text * rows).sum() / rows.sum()
    return float(mean), float(max((fixed / rows + np.maximum(text, most_text)).max(), 1))


def _sample_text(
    stream: pa.NativeFile, metadata: pq.FileMetaData, group_index: int, texts: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of text and binary in a group's first batches, and their rows. As dictionaries they stay small."""
    group = metadata.row_group(group_index)
    chunks = [group.column(index) for index in texts]
    stored = sum(chunk.total_uncompressed_size + 4 * chunk.num_values for chunk in chunks)
    batch_rows = int(np.clip(BATCH_BYTES // 8 * group.num_rows // stored, 1, _SAMPLE_ROWS))
    paths = [chunk.path_in_schema for chunk in chunks]
    has_deltas = any("DELTA" in encoding for chunk in chunks for encoding in chunk.encodings)
    if has_deltas:  # Arrow cannot read those as dictionaries.
        batch_rows = min(batch_rows, _SAMPLE_ROWS_IN_FULL)
    parquet = pq.ParquetFile(
        stream, metadata=metadata, read_dictionary=None if has_deltas else paths, buffer_size=2**16, pre_buffer=False
    )
    sizes, counts = [], []
    batches = parquet.iter_batches(batch_rows, [group_index], paths, use_threads=False)
    for batch in itertools.islice(batches, _MOST_SAMPLES):
        size, entry_bytes = _text_bytes(batch.to_struct_array())
        sizes.append(size)
        counts.append(len(batch))
        # Long entries in a dictionary that the first rows hardly use may fill the later ones.
        if entry_bytes <= 2 * sizes[0] / counts[0] + 64:
            break
    return np.array(sizes), np.array(counts)


def _text_bytes(array: pa.Array) -> tuple[int, float]:
    """The decoded bytes of its values, and the mean length of an entry in its dictionaries."""
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if pa.types.is_dictionary(array.type):
        lengths = pc.binary_length(array.dictionary)
        return pc.sum(lengths.take(array.indices)).as_py() or 0, pc.mean(lengths).as_py() or 0
    if not array.type.num_fields:
        return array.nbytes, 0
    children = array.flatten() if pa.types.is_struct(array.type) else [array.values]
    sizes, entries = zip(*map(_text_bytes, children))
    return sum(sizes), sum(entries)
