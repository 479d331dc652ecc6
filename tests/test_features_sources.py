"""Finding files by glob and list, and reading Parquet in tables of a bounded size."""

import base64
import pickle

import lz4.frame
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_preproc import InputError
from rl_preproc.logs.files import find_files
from rl_preproc.logs.readers import BATCH_BYTES, ReadOptions
from rl_preproc.logs.schemas import common_schema, conformed
from rl_preproc.tables.options import ColumnOptions

TREE = ["a.csv", "b.csv", "[b].csv", "_c.csv", "day=1/a.csv", "day=2/hour=3/a.csv", "run[1]/a.csv"]


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("obs\n1\n")
    return lambda paths: [
        file.location.path.removeprefix(f"{tmp_path.as_posix()}/") for file in find_files(paths, None)
    ]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("*.csv", ["[b].csv", "a.csv", "b.csv"]),
        ("?.csv", ["a.csv", "b.csv"]),
        ("[ac].csv", ["a.csv"]),
        ("[b].csv", ["[b].csv"]),
        ("run[1]/*.csv", ["run[1]/a.csv"]),
        ("_*", ["_c.csv"]),
        ("**/a.csv", ["a.csv", "day=1/a.csv", "day=2/hour=3/a.csv", "run[1]/a.csv"]),
        ("day=*", ["day=1/a.csv", "day=2/hour=3/a.csv"]),
        (("b.csv", "?.csv", "day=1", "day=1/../b.csv"), ["b.csv", "a.csv", "day=1/a.csv"]),
    ],
)
def test_globs_and_lists_give_each_file_once(found, tmp_path, paths, expected):
    assert found(paths) == expected
    if isinstance(paths, str):
        assert found(tmp_path / paths) == found(f"{tmp_path.as_uri()}/{paths}") == expected


def test_folders_below_a_globs_fixed_start_are_columns(found):
    assert find_files("day=2/*/*.csv", None)[0].partition == {"hour": "3"}
    assert find_files(["day=2/hour=3/a.csv", "d*/**/*.csv"], None)[0].partition == {"day": "2", "hour": "3"}


@pytest.mark.parametrize(
    ("paths", "message"),
    [([], "is empty"), (["a.csv", "*.tsv"], r"\*\.tsv in .* matches no"), (["a.csv", "a.json"], "csv and jsonl")],
)
def test_inputs_that_give_nothing_or_two_formats_are_refused(found, tmp_path, paths, message):
    (tmp_path / "a.json").touch()
    with pytest.raises(InputError, match=message):
        found(paths)


@pytest.mark.parametrize("mark", ["_delta_log/0.json", "metadata/v1.metadata.json", "UNFINISHED.parquet"])
def test_a_glob_is_refused_only_for_what_it_reaches(found, tmp_path, mark):
    (tmp_path / "day=1" / mark).parent.mkdir(exist_ok=True)
    (tmp_path / "day=1" / mark).touch()
    with pytest.raises(InputError, match=r"changed and deleted rows|unfinished"):
        found("day=*/a.csv")
    assert found("*/hour=3/*.csv") == ["day=2/hour=3/a.csv"]


def scanned(folder, table, **options):
    pq.write_table(table, folder / "a.parquet", **options)
    return find_files(folder / "a.parquet", None)[0].scan(ReadOptions(), ColumnOptions())


@pytest.mark.parametrize("nested_dictionary", [False, True])
def test_small_row_groups_are_read_as_one_table_with_one_look_at_the_footer(tmp_path, monkeypatch, nested_dictionary):
    table = pa.table({"obs": np.arange(5000.0)})
    if nested_dictionary:
        tags = pa.array([str(i % 7) for i in range(5000)]).dictionary_encode()
        table = table.append_column("tags", pa.ListArray.from_arrays(np.arange(5001), tags))
    source = scanned(tmp_path, table, row_group_size=5)
    monkeypatch.setattr(pq, "read_metadata", None)
    assert len(pickle.dumps(source)) < 2000
    copy = pickle.loads(pickle.dumps(source))
    assert copy.breaks() == source.breaks() == list(range(0, 5000, 5))
    for start, stop in [(0, 5000), (3, 4), (7, 4995)]:
        (read,) = copy.read(start, stop, source.schema)
        assert read.to_pydict() == table[start:stop].to_pydict()
        assert read["obs"].num_chunks == 1


ROWS, TEXT = 20_000, "x" * 2000
PACKED = base64.b64encode(lz4.frame.compress(pickle.dumps(np.zeros(500, np.float32)))).decode()
WIDE_ROWS = {
    "text": lambda: pa.repeat(TEXT, ROWS),
    "large": lambda: pa.repeat(TEXT, ROWS).cast(pa.large_string()),
    "json": lambda: pa.repeat(TEXT, ROWS).cast(pa.json_()),
    "binary": lambda: pa.repeat(TEXT.encode(), ROWS),
    "fixed binary": lambda: pa.repeat(pa.scalar(TEXT.encode(), pa.binary(2000)), ROWS),
    "list": lambda: pa.repeat([TEXT[:500]] * 4, ROWS),
    "struct": lambda: pa.repeat({"n": 1, "text": TEXT}, ROWS),
    "map": lambda: pa.repeat(pa.scalar([(TEXT, 1)], pa.map_(pa.string(), pa.int8())), ROWS),
    "dictionary": lambda: pa.repeat(TEXT, ROWS).dictionary_encode(),
    "distinct": lambda: pa.array([f"{i}{TEXT}" for i in range(ROWS)]),
    "delta": lambda: pa.repeat(TEXT, ROWS),
    "packed": lambda: pa.repeat(PACKED, ROWS),
}


@pytest.mark.parametrize("kind", WIDE_ROWS)
def test_size_and_tables_go_by_decoded_bytes(tmp_path, kind):
    options = {"use_dictionary": False, "column_encoding": {"obs": "DELTA_BYTE_ARRAY"}} if kind == "delta" else {}
    table = pa.table({"eps_id": np.arange(ROWS), "obs": WIDE_ROWS[kind]()})
    source = scanned(tmp_path, table, row_group_size=ROWS // 2, **options)
    assert source.size == pytest.approx(2000 * ROWS, rel=0.2)
    lengths = [len(read) for read in source.read(0, ROWS, source.schema)]
    assert sum(lengths) == ROWS and 2000 * max(lengths) == pytest.approx(BATCH_BYTES, rel=0.2)


@pytest.mark.parametrize("long_rows", [1, 100_000])
def test_text_that_begins_late_is_counted_as_often_as_it_occurs(tmp_path, long_rows):
    indices = (np.arange(300_000) >= 300_000 - long_rows).astype(np.int8)
    source = scanned(tmp_path, pa.table({"obs": pa.DictionaryArray.from_arrays(indices, ["", TEXT])}))
    assert source.size == pytest.approx(4 * 300_000 + 2000 * long_rows, rel=0.2)


def test_column_names_are_listed_once_for_a_wide_table(tmp_path):
    source = scanned(tmp_path, pa.table({f"c{i}": [1] for i in range(50)}))
    (table,) = source.read(0, 1, source.schema)
    listings = []

    class Counting:
        schema = pa.schema([])  # Unlike the common one, so that the columns are matched by name.
        __getitem__ = staticmethod(table.column)
        column_names = property(lambda _: listings.append(1) or table.column_names)

    assert conformed(Counting(), common_schema([source]), {}) == table
    assert len(listings) == 1
