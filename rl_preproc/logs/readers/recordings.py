"""RLlib's offline recordings as a row for each step. Their pickles are read as data."""

from __future__ import annotations

import base64
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa

from rl_preproc.checkpoints import decoding, inert, limits
from rl_preproc.errors import InputError
from rl_preproc.tables.arrays import is_text
from rl_preproc.tables.batches import to_arrow

_LZ4_IN_BASE64 = "BCJNG"
# RLlib's own bookkeeping. People who lay out their logs for RLlib have the first of these at most.
_BOOKKEEPING = {"eps_id", "unroll_id", "agent_index", "module_id", "weights_seq_no", "action_dist_inputs", "vf_preds"}
ACTION_COLUMNS = ("actions", "prev_actions")


def has_recorded_columns(names: list[str]) -> bool:
    return {"obs", "actions"} <= set(names) and len(_BOOKKEEPING.intersection(names)) >= 2


def may_be_recorded(names: list[str]) -> bool:
    """A recording with columns dropped has these, and so has a table that was laid out for RLlib's estimators."""
    return {"eps_id", "obs", "actions", "new_obs", "action_logp"} <= set(names)


def _is_packed(value: object) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_IN_BASE64)


def _unpack(text: str) -> np.ndarray:
    decompressor = lz4.frame.LZ4FrameDecompressor()
    content = decompressor.decompress(base64.b64decode(text), limits.DECOMPRESSED_BYTES + 1)
    limits.require(len(content), limits.DECOMPRESSED_BYTES, "the size of a packed array in bytes")
    if not isinstance(value := inert.loads(content), np.ndarray | np.generic):
        raise InputError(f"a packed value holds {value!r:.80}; expected a numeric array.")
    return np.asarray(value)


def packed_columns(first: pa.Table) -> list[str]:
    return [field.name for field in first.schema if is_text(field.type) and _is_packed(first[field.name][0].as_py())]


def unpack_columns(table: pa.Table, packed: list[str]) -> pa.Table:
    for name in packed:
        column = to_arrow(np.stack([_unpack(text) for text in table[name].to_pylist()]))
        table = table.set_column(table.column_names.index(name), name, column)
    return table


def holds_episodes(first: pa.Table) -> bool:
    return first.column_names == ["item"] and isinstance(first["item"][0].as_py(), bytes)


def unpack_episodes(table: pa.Table) -> pa.Table:
    episodes = [_episode(decoding.unpack_msgpack(content)) for content in table["item"].to_pylist()]
    return pa.concat_tables([one for one in episodes if one] or [pa.table({})], promote_options="permissive")


def _episode(state: dict[str, Any]) -> pa.Table | None:
    steps = np.arange(state["t_started"], state["t"])

    def column(buffer: dict[str, Any]) -> pa.Array:
        def rows(data: Any) -> Any:
            # A chunk begins with steps that the chunk before it holds too, and has one more observation.
            if isinstance(data, dict):
                return {key: rows(part) for key, part in data.items()}
            part = data[buffer["lookback"] :][: len(steps)]
            return part if isinstance(part[0], dict | list) else np.asarray(part)

        return to_arrow(_tuples(rows(buffer["data"])))

    if not len(steps):
        return None
    ends = steps == steps[-1]
    return pa.table(
        {
            "eps_id": [state["id_"]] * len(steps),
            "t": steps,
            "obs": column(state["observations"]),
            "actions": column(state["actions"]),
            "rewards": column(state["rewards"]).cast(pa.float64()),
            "terminateds": ends & bool(state["is_terminated"]),
            "truncateds": ends & bool(state["is_truncated"]),
            **{name: column(buffer) for name, buffer in (state.get("extra_model_outputs") or {}).items()},
        }
    )


def _tuples(rows: object) -> object:
    """msgpack turns the rows of a Tuple space into lists."""
    if not isinstance(rows, list):
        return rows
    return [tuple(row) if isinstance(row, list) else row for row in rows]


def is_sample_batch(record: object) -> bool:
    return isinstance(record, dict) and record.get("type") in ("SampleBatch", "MultiAgentBatch")


def unpack_sample_batch(record: dict[str, Any]) -> pa.Table:
    if record["type"] == "MultiAgentBatch":
        tables = []
        for policy_id, batch in record["policy_batches"].items():
            table = unpack_sample_batch({"type": "SampleBatch", **batch})
            tables.append(table.append_column("policy_id", pa.array([policy_id] * len(table), pa.string())))
        return pa.concat_tables(tables, promote_options="permissive")
    columns = {name: _unpack(x) if _is_packed(x) else x for name, x in record.items() if name != "type"}
    rows = len(columns["obs"])
    # A recurrent policy's states and seq_lens have an entry for each sequence, not for each step.
    by_step = {}
    for name, values in columns.items():
        is_by_sequence = name == "seq_lens" or name.startswith("state_in_")
        if not is_by_sequence and len(values) == rows:
            by_step[name] = to_arrow(values) if isinstance(values, np.ndarray) else values
    return pa.table(by_step)
