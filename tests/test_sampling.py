"""`sampled_action` is a sample: rows draw independently, and a job repeats its draws."""

import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from rl_preproc import Policy, PolicyPreprocessor, generate_features

ROWS = 400
SAME = np.ones((ROWS, 4))
IDS = {
    "binary": pa.array([i.to_bytes(3, "big") for i in range(ROWS)]),
    "uuid": pa.array([uuid.UUID(int=i).bytes for i in range(ROWS)], pa.uuid()),
    "19 digits": pa.array(2**62 + np.arange(ROWS)),
    "unsigned": pa.array(np.uint64(2**63) + np.arange(ROWS, dtype=np.uint64)),
    "nanoseconds": pa.array(np.arange(ROWS), pa.timestamp("ns")),
    "text": pa.array(map(str, range(ROWS))).dictionary_encode(),
}


@pytest.fixture
def policy(case):
    """Its draws are unclipped floats, so two equal ones had the same noise."""
    return Policy.from_checkpoint(case("unbounded").path)


def distinct(draws):
    return len({tuple(row) for row in (draws.to_pylist() if hasattr(draws, "to_pylist") else draws)})


def test_predict_draws_afresh_unless_it_is_seeded(policy):
    def draw(obs, **options):
        return policy.predict(obs, "sampled_action", **options)["sampled_action"]

    assert distinct([draw(SAME[:1])[0] for _ in range(50)]) == 50
    assert distinct([*draw(SAME, seed=0), *draw(SAME, seed=1)]) == 2 * ROWS
    np.testing.assert_array_equal(draw(SAME, seed=0), draw(SAME.astype("f"), seed=0))


@pytest.mark.parametrize("kind", IDS)
def test_named_steps_draw_independently_whatever_their_batch_and_other_columns(policy, kind):
    pre = PolicyPreprocessor(policy, outputs="sampled_action", episode_column="e", step_column="t")
    table = pa.table({"obs": SAME.tolist(), "e": IDS[kind], "t": [0] * ROWS})
    whole = pre.transform_batch(table)["policy_sampled_action"]
    assert distinct(whole) == ROWS
    some = np.arange(ROWS)[::-3]
    part = pre.transform_batch(table.take(some).append_column("note", [some]))["policy_sampled_action"]
    np.testing.assert_allclose(part.to_pylist(), whole.take(some).to_pylist(), atol=1e-6)


def test_equal_rows_draw_independently_in_and_across_blocks(policy, ray2):
    pre, table = PolicyPreprocessor(policy, outputs="sampled_action"), pa.table({"obs": SAME.tolist()})
    assert distinct(pre.transform_batch(table)["policy_sampled_action"]) == ROWS
    blocks = ray.data.from_arrow([table] * 3)
    first, again = (pre.transform(blocks, batch_size=100).take_batch(9999, batch_format="pyarrow") for _ in range(2))
    assert first.column_names == ["obs", "policy_sampled_action"] and distinct(first[1]) == 3 * ROWS
    assert sorted(first[1].to_pylist()) == sorted(again[1].to_pylist())


def test_equal_files_draw_independently_and_a_resumed_job_repeats_its_draws(policy, tmp_path):
    (tmp_path / "in").mkdir()
    for name in "abc":
        pq.write_table(pa.table({"obs": SAME.tolist()}), tmp_path / f"in/{name}.parquet", row_group_size=100)

    def draws():
        folder = generate_features(policy, tmp_path / "in", tmp_path / "out", outputs="sampled_action").path
        return pq.read_table(folder)["policy_sampled_action"]

    first = draws()
    assert distinct(first) == 3 * ROWS
    min(tmp_path.glob("out/part-*")).unlink()
    assert draws() == first
