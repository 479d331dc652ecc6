"""`get_loader`: each row once an epoch, in equal steps on every worker."""

import datetime
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import train
from spies import random_table

from rl_preproc import InputError, PolicyPreprocessor, PolicyTorchTrainer, get_loader
from rl_preproc.tables.arrays import from_numpy
from rl_preproc.training import shards
from rl_preproc.training.batching import Schedule, batches
from rl_preproc.training.tensors import WideRows, to_arrays


@settings(max_examples=300)
@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(1, 9), st.integers(0, 3), st.data())
def test_any_windows_give_each_row_once_in_the_agreed_steps(sizes, batch_size, doubt, data):
    rows = sum(sizes)
    most = rows + data.draw(st.integers(0, doubt))
    fewest = max(most - doubt, 1)
    schedule = Schedule(steps=min(-(-most // batch_size), fewest), batch_size=batch_size, fewest_rows=fewest)
    windows = [{"id": part} for part in np.split(np.arange(rows), np.cumsum(sizes)[:-1])]
    rng, mixing = data.draw(st.sampled_from([None, np.random.default_rng(0)])), data.draw(st.sampled_from([0, 80]))
    found = [batch["id"].tolist() for batch in batches(windows, schedule, torch.device("cpu"), rng, mixing)]
    ids = [row for batch in found for row in batch]
    assert len(found) == schedule.steps and all(found)
    assert (sorted(ids) if rng else ids) == list(range(rows))
    assert max(map(len, found)) <= batch_size or schedule.steps * batch_size < rows


def test_columns_that_are_no_numbers_pass_as_they_are():
    when = [datetime.datetime(2027, 1, day) for day in (1, 2)]
    table = pa.table(
        {
            "id": ["a", None],
            "kind": pa.array(["x", "y"]).dictionary_encode(),
            "at": when,
            "count": [1, None],
            "vector": [None, [1.0, 2.0]],
            "ragged": [[1], [2, 3]],
            "info": [{"n": 2**62, "note": "p"}, {"n": 1, "note": "q"}],
        }
    )
    found = to_arrays([table[:1], table[1:]], None)
    assert [found[name].tolist() for name in ("id", "kind", "at")] == [["a", None], ["x", "y"], when]
    np.testing.assert_equal([found["count"], found["vector"]], [[1, np.nan], [[np.nan] * 2, [1, 2]]])
    assert [row.tolist() for row in found["ragged"]] == [[1], [2, 3]] and found["info.n"].tolist() == [2**62, 1]
    assert list(to_arrays([table], ["info", "id"])) == ["info.n", "info.note", "id"]
    with pytest.raises(InputError, match="no column 'ID'"):
        to_arrays([table], ["ID"])


def test_outside_a_loop_it_says_where_it_works():
    with pytest.raises(InputError, match="only inside"):
        get_loader()


@pytest.mark.slow
@pytest.mark.xdist_group("3 cpus")
@pytest.mark.parametrize("stream", [False, True])
def test_workers_share_every_row_in_equal_steps(case, start_ray, tmp_path, monkeypatch, stream):
    start_ray(3)
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 30)
    table = random_table(101).append_column("name", [[f"row {i}" for i in range(101)]])
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=30)

    def loop():
        def epoch(loader):
            found = list(loader)
            assert len(found) == len(loader) == 6 and all(0 < len(batch["id"]) <= 10 for batch in found)
            assert all(batch["name"].tolist() == [f"row {i}" for i in batch["id"]] for batch in found)
            ids = torch.cat([batch["id"] for batch in found]).tolist()
            found[0]["id"].zero_()  # No later epoch may see this.
            return ids

        seeded = get_loader("train", 10, shuffle=True, seed=1)
        seen = {
            "first": epoch(seeded),
            "second": epoch(seeded),
            "same seed": epoch(get_loader("train", 10, True, seed=1)),
        }
        if not stream:
            seen |= {f"unseeded {i}": epoch(get_loader("train", 10, shuffle=True)) for i in range(2)}
            shards._memory_budget = lambda: 1000
            seen["block-wise"] = epoch(get_loader("train", 10, shuffle=True, columns=["id", "name"]))
        (whole,) = get_loader("valid", columns=["policy_probs"])
        assert list(whole) == ["policy_probs"] and whole["policy_probs"].shape == (101, 3)
        (tmp_path / f"rank-{train.get_context().get_world_rank()}").write_bytes(pickle.dumps(seen))

    PolicyTorchTrainer(
        loop,
        preprocessor=PolicyPreprocessor(case("ppo").path, outputs="probs"),
        datasets={"train": tmp_path / "in.parquet", "valid": ray.data.from_arrow(table)},
        dataset_config=train.DataConfig(datasets_to_split=["train"]),
        stream=stream,
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(storage_path=str(tmp_path)),
    ).fit()
    one, other = (pickle.loads(file.read_bytes()) for file in tmp_path.glob("rank-*"))
    assert all(sorted(one[name] + other[name]) == list(range(101)) and one[name] != sorted(one[name]) for name in one)
    assert one["first"] != one["second"]
    assert stream or (one["first"] == one["same seed"] and one["unseeded 0"] != one["unseeded 1"])


def test_images_are_served_from_their_blocks():
    images = np.random.default_rng(0).integers(0, 256, (7, 64, 64, 3), np.uint8)
    tables = [pa.table({"id": rows, "image": from_numpy(images[rows])}) for rows in np.split(np.arange(7), [2, 5])]
    windows = [to_arrays(tables[:2], None), to_arrays(tables[2:], None)]
    schedule = Schedule(steps=4, batch_size=2, fewest_rows=7)
    found = list(batches(windows, schedule, torch.device("cpu"), np.random.default_rng(0)))
    assert isinstance(windows[0]["image"], WideRows) and sum(len(batch["id"]) for batch in found) == 7
    for batch in found:
        np.testing.assert_array_equal(batch["image"], images[batch["id"].numpy()], strict=True)
