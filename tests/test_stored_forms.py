"""Each way to store a column gives one result through each interface."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray.data.extensions import ArrowTensorArray
from rllib_oracle import numbers
from spies import collect

from rl_preproc import PolicyPreprocessor, generate_features
from rl_preproc.training.tensors import TensorColumns

VECTORS = {
    "list": lambda x: pa.array(x.tolist()),
    "flat list": lambda x: pa.array(x.reshape(len(x), -1).tolist(), pa.large_list(pa.from_numpy_dtype(x.dtype))),
    "fixed list": lambda x: pa.FixedSizeListArray.from_arrays(x.ravel(), x[0].size),
    "Arrow tensor": pa.FixedShapeTensorArray.from_numpy_ndarray,
    "Ray tensor": ArrowTensorArray.from_numpy,
}


def stored(column, form):
    if pa.types.is_struct(column.type):
        return pa.StructArray.from_arrays([stored(x, form) for x in column.flatten()], [x.name for x in column.type])
    values = np.array(column.to_pylist())
    return column if values.ndim == 1 else VECTORS[form](values)


@pytest.mark.parametrize("form", VECTORS)
@pytest.mark.parametrize("name", ["nested", "cnn"])
def test_every_interface_reads_every_form(case, ray2, tmp_path, name, form):
    path, golden = case(name).path, case(name).golden
    obs = stored(golden["obs"].combine_chunks(), form)
    table = golden.select(["episode_id", "t"]).append_column("obs", obs).append_column("unread", obs)
    pre, order = PolicyPreprocessor(path, outputs="value"), [("episode_id", "ascending"), ("t", "ascending")]
    pq.write_table(table, tmp_path / "in.parquet")
    results = [
        pre.transform_batch(table),
        collect(pre.transform(ray.data.from_arrow([table[:9], table[9:]]))),
        collect(pre.read(tmp_path / "in.parquet")),
        pq.read_table(
            generate_features(path, tmp_path / "in.parquet", tmp_path / "out", outputs="value", engine="threads").path
        ),
    ]
    for result in (result.sort_by(order) for result in results):
        np.testing.assert_allclose(result["policy_value"], golden["value"], atol=1e-4)
        np.testing.assert_array_equal(numbers(result["unread"]), numbers(golden["obs"]))
        batch = ray.data.from_arrow(TensorColumns([pre.stage]).convert(result)).take_batch(3)
        column, shape = ("obs.b.2", (3, 2, 2)) if name == "nested" else ("obs", (3, 10, 10, 1))
        assert batch[column].shape == shape
