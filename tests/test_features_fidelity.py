"""Each input row comes out once with its own values, or the job says why not."""

import itertools
import json
import os
import shutil
import sys
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rl_preproc import InputError, Policy, RLPreprocError, generate_features
from rl_preproc.runtime.program import Program

links = pytest.mark.skipif(sys.platform == "win32", reason="makes symbolic links")
OBS = [0.5, -1.25, 2.0, 0.125]
COLUMNS = list("abcd")


@pytest.fixture
def policy(case):
    return Policy.from_checkpoint(case("ppo").path)


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


@pytest.fixture
def features(policy, logs, tmp_path, monkeypatch):
    """Adds the files to the input folder, and gives the result of a job in this process."""

    def run(files=None, policy=policy, input=logs, output=tmp_path / "out", **options):
        write(logs, files or {})
        return pq.read_table(generate_features(policy, input, output, **options).path)

    return run


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, folder / name)
        else:
            (folder / name).write_bytes(content.encode())


def rows(*ids, **columns):
    return pa.table({"id": list(ids), "obs": [OBS] * len(ids), **columns})


def ids(table):
    return sorted(table["id"].to_pylist())


def csv(cells, name="note", delimiter=",", place=4):
    """A file with the cells, as they are, in one more column."""
    lines = [[*COLUMNS[:place], name, *COLUMNS[place:]]]
    lines += [[*map(str, OBS[:place]), cell, *map(str, OBS[place:])] for cell in cells]
    return "".join(delimiter.join(line) + "\n" for line in lines)


def jsonl(cells):
    return "".join(f'{{"obs": {OBS}, "x": {cell}}}\n' for cell in cells)


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize(
    "strays",
    [{7: '"big'}, {7: '"big', 4000: '"red'}, {7: '"big', 4000: '12"'}, {7: '"', 8: '"'}, {7: '"Best" shop'}],
    ids=["open", "opened twice", "closed by inches", "ditto marks", "part of a cell"],
)
def test_a_stray_quote_is_named_by_its_line_or_read_as_a_character(features, strays, delimiter, place):
    cells = [strays.get(i, "x") for i in range(5000)]
    with pytest.raises(InputError, match=r"x\.csv: line 9 .*--quoting none"):
        features({"x.csv": csv(cells, delimiter=delimiter, place=place)}, obs_column=COLUMNS)
    assert features(obs_column=COLUMNS, quoting="none")["note"].to_pylist() == cells


@pytest.mark.parametrize("place", [0, 1, 2, 4])
def test_quoted_cells_may_have_several_lines_and_inch_marks_need_no_quotes(features, place):
    notes = ["one\ntwo", 'say "hi",\n\nthen, go', "a, b\nc, d, e, f, g", "x\n1,2,3,4,5\ny\nz", "\n"] * 2000
    cells = ['"' + note.replace('"', '""') + '"' for note in notes]
    table = features({"x.csv": csv([*cells, '5" nail', '6"'], place=place)}, obs_column=COLUMNS)
    assert table["note"].to_pylist() == [*notes, '5" nail', '6"']


def test_a_list_may_have_several_lines(features):
    assert len(features({"x.csv": pd.DataFrame({"obs": [json.dumps(OBS, indent=1)], "n": 1}).to_csv(index=False)})) == 1


def test_a_cell_that_holds_rows_is_read_on_request(features):
    with pytest.raises(InputError, match="--quoting strict"):
        features({"x.csv": csv(['"x\n1,2,3,4,y"'])}, obs_column=COLUMNS)
    assert len(features(obs_column=COLUMNS, quoting="strict")) == 1


@pytest.mark.parametrize("cells", [["min", "max", "sum"], ["part", "part", "Total"], ["sum"]])
def test_a_last_row_that_sums_nothing_is_a_row(features, cells):
    assert features({"x.csv": csv(cells, place=0)}, obs_column=COLUMNS)["note"].to_pylist() == cells


@pytest.mark.parametrize("content", ["{}", "[1]", "not JSON", '{"format_version": 1, "inputs": []}'])
def test_another_programs_marks_hide_nothing(features, content):
    files = {"a/_manifest.json": content, "a/x.parquet": rows(1), "b/_unfinished/x": "", "b/x.parquet": rows(2)}
    assert ids(features(files)) == [1, 2]


def test_a_parent_of_feature_folders_is_read_whole(features, logs, tmp_path):
    for day in (1, 2):
        features({f"{day}.parquet": rows(day)}, input=logs / f"{day}.parquet", output=tmp_path / f"all/day={day}")
    again = {"input": tmp_path / "all", "prefix": "again_"}
    assert features(**again)["day"].to_pylist() == ["1", "2"]
    write(tmp_path / "all", {"day=3/UNFINISHED.parquet": ""})
    with pytest.raises(InputError, match="day=3 is an unfinished"):
        features(**again)
    write(tmp_path / "all", {"x.parquet": rows(3)})
    with pytest.raises(InputError, match=r"beside .*day=1, a feature folder"):
        features(**again)


def test_a_folders_own_features_are_left_out_even_after_a_move(features, logs, tmp_path):
    for name in ("first", "second", "second"):
        assert ids(features(None if (logs / "first").exists() else {"x.parquet": rows(1)}, output=logs / name)) == [1]
    assert ids(features(input=shutil.move(logs, tmp_path / "moved"))) == [1]


def test_an_output_folder_hides_no_input(features, logs):
    with pytest.raises(InputError, match="lies in the output folder"):
        features({"a/x.jsonl": jsonl([1]), "b/x.jsonl": jsonl([2])}, output=logs / "b", overwrite=True)


@links
def test_each_file_counts_once_whatever_links_lead_to_it(features, logs, tmp_path):
    write(tmp_path, {"in/day=1/x.parquet": rows(1), "in/day=2/x.parquet": rows(2), "far/x.parquet": rows(3)})
    write(tmp_path, {"unrelated.parquet": rows(4)})
    targets = {"current": "day=2", "a.parquet": "day=1/x.parquet", "day=1/loop": "..", "up": "..", ".#lock": "gone"}
    for name, target in (targets | {"day=3": "../far", "archive": "../far", "results": "../out"}).items():
        (logs / name).symlink_to(target)
    (tmp_path / "out").mkdir()
    for _ in range(2):
        assert features().select(["id", "day"]).to_pydict() == {"id": [1, 2, 3], "day": ["1", "2", "3"]}


@links
@pytest.mark.parametrize(("name", "target"), [("b.parquet", "gone"), ("day=2", "/gone"), ("self", "self")])
def test_a_link_to_nothing_is_refused(features, logs, name, target):
    (logs / name).symlink_to(target)
    with pytest.raises(InputError, match=f"{name} is a link"):
        features({"a.parquet": rows(1)})


@pytest.mark.parametrize("inside", ["", "t", "t/data", "t/data/day=1"])
@pytest.mark.parametrize(
    ("kind", "mark"),
    [("Delta", "_delta_log/0.json"), ("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_a_table_with_versions_is_refused(features, logs, kind, mark, inside):
    with pytest.raises(InputError, match=kind):
        features({f"t/{mark}": "{}", "t/data/day=1/x.parquet": rows(1)}, input=logs / inside, format="parquet")


@pytest.mark.parametrize(("files", "format"), [({}, None), ({"_SUCCESS": ""}, None), ({"x.parquet": rows(1)}, "csv")])
def test_an_input_with_no_files_is_refused(features, tmp_path, files, format):
    with pytest.raises(InputError, match="holds no"):
        features(files, format=format)
    assert not (tmp_path / "out").exists()


@pytest.fixture
def on_third_part(monkeypatch):
    """Cuts jobs into parts of about 20 rows, and calls an action once, when the policy starts on the third."""
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 20)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # One part at a time, in order.
    run, calls = Program.run, itertools.count(1)

    def install(action):
        def spy(program, feed, count, *args, **options):
            if count and next(calls) == 3:
                action()
            return run(program, feed, count, *args, **options)

        monkeypatch.setattr(Program, "run", spy)

    return install


@pytest.mark.parametrize("keep_time", [False, pytest.param(True, marks=links)])
def test_a_file_that_is_rewritten_meanwhile_fails_the_job(features, logs, on_third_part, keep_time):
    def rewrite():
        before = (logs / "x.jsonl").stat()
        write(logs, {"x.jsonl": jsonl(reversed(range(100)))})
        if keep_time:
            os.utime(logs / "x.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))

    on_third_part(rewrite)
    with pytest.raises(InputError, match=r"x\.jsonl: it changed while"):
        features({"x.jsonl": jsonl(range(100))})
    assert features()["x"].to_pylist() == list(reversed(range(100)))


@pytest.mark.parametrize("failure", [RuntimeError("CUDA out of memory"), MemoryError("out of memory"), OSError("busy")])
def test_a_failure_of_the_policy_is_named_and_keeps_the_parts(features, policy, logs, tmp_path, on_third_part, failure):
    def fail():
        raise failure

    on_third_part(fail)
    with pytest.raises(RLPreprocError, match=f"^the policy failed .{type(failure).__name__}: {failure}") as caught:
        features({"x.parquet": rows(*range(100))})
    assert not isinstance(caught.value, InputError)
    assert generate_features(policy, logs, tmp_path / "out").new_rows == 60


@pytest.mark.parametrize("size", [0, 200])
@pytest.mark.parametrize("ending", ["part", "dealt"])
def test_a_staged_file_that_is_cut_short_is_made_again(features, case, tmp_path, monkeypatch, ending, size):
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 5)
    options = {"policy": case("lstm").path, "episode_column": "id", "step_column": "t"}
    written, write_table = itertools.count(), pq.ParquetWriter.write_table

    def interrupted(*args, **options):
        if next(written) == 3:
            raise KeyboardInterrupt
        write_table(*args, **options)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", interrupted)
    with pytest.raises(KeyboardInterrupt):
        features({"x.parquet": rows(*range(100), t=[0] * 100)}, **options)
    os.truncate(min(tmp_path.glob(f"out/_unfinished/*/*.{ending}")), size)
    assert ids(features(**options)) == list(range(100))


@pytest.mark.parametrize("apart", [False, True], ids=["one file", "two files"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([2**64 - 1, 1], [2**64 - 1, 1]),
        ([-(2**63), 2**63 - 1], [-(2**63), 2**63 - 1]),
        ([2**63 + 1, -1], [str(2**63 + 1), "-1"]),
        ([10**40 + 1, "null"], [str(10**40 + 1), None]),
        ([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
        ([f'{{"ids": [{2**63 + 1}, {2**64 - 1}]}}', '{"ids": []}'], [{"ids": [2**63 + 1, 2**64 - 1]}, {"ids": []}]),
        (
            [f'{{"n": {10**20}, "s": "\\":{10**20}"}}', '{"n": 1}'],
            [{"n": str(10**20), "s": f'":{10**20}'}, {"n": "1", "s": None}],
        ),
        ([1e300, 1], [1e300, 1.0]),
        (["-Infinity", "NaN"], [-np.inf, None]),
    ],
)
def test_json_numbers_keep_their_values(features, cells, expected, apart):
    files = {f"{i}.jsonl": jsonl([cell]) for i, cell in enumerate(cells)} if apart else {"x.jsonl": jsonl(cells)}
    assert features(files)["x"].to_pylist() == expected


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("x", [["123456789012345678"], ["5.0"]]),
        ("x", [["5.0"], ["-123456789012345678"]]),
        ("id", [["1.10", "2.25"]]),
        ("orderId", [["7"], ["1e5"]]),
        ("x", [["1.1", "1.10"]]),
        ("x", [["12e345", "1"]]),
        ("x", [["12e3", "1"]]),
        ("x", [["1e999", "1"]]),
        ("x", [["1e-999", "1"]]),
        ("x", [["1700000000.123456789"]]),
    ],
)
def test_csv_cells_that_a_float_would_change_stay_text(features, name, files):
    table = features({f"{i}.csv": csv(cells, name) for i, cells in enumerate(files)}, obs_column=COLUMNS)
    assert table[name].to_pylist() == [cell for cells in files for cell in cells]


@pytest.mark.parametrize("name", ["price", "paid"])
def test_csv_floats_as_people_save_them_are_numbers(features, name):
    cells = ["0.50", "1e-05", "5.0", "5", "2.5", "1.10", "1.5E+03", "5e-324", "0.30000000000000004", f"{0.1:.18e}"]
    assert features({"x.csv": csv(cells, name)}, obs_column=COLUMNS)[name].to_pylist() == list(map(float, cells))


@pytest.mark.parametrize("exact", [2**60 + 1, Decimal("1234567890123456789.01")])
def test_parquet_numbers_are_not_rounded_to_fit_another_file(features, exact):
    with pytest.raises(InputError, match=r"column 'id'.*Store it alike"):
        features({"a.parquet": rows(exact), "b.parquet": rows(0.5)})


@pytest.mark.parametrize(
    "times",
    [
        pa.array([datetime(9999, 12, 31), datetime(1, 1, 1), None]),
        pa.array([[{"at": datetime(9999, 12, 31, 1, 2, 3, 4)}], [], None]),
        pa.array([1, 1_700_000_000_123_456_789, None], pa.timestamp("ns")),
    ],
)
def test_int96_times_keep_their_values_in_microseconds_if_they_can(features, logs, times):
    pq.write_table(
        rows(1, 2, 3, at=times), logs / "x.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    assert features()["at"].combine_chunks() == times


@pytest.fixture
def logp(features, case, tmp_path):
    """The log-probabilities of a policy that unsquashes, for files with these columns beside obs and actions."""
    counter = itertools.count()

    def run(*tables, ending="parquet", **options):
        folder = tmp_path / f"logs{next(counter)}"
        folder.mkdir()
        for i, names in enumerate(tables):
            action = np.full(policy.action_space.shape, 0.25).tolist()
            frame = pd.DataFrame({"obs": [OBS], "actions": [action], **dict.fromkeys(names, 1)})
            save = {"parquet": frame.to_parquet, "csv": frame.to_csv}.get(ending)
            file = folder / f"{i}.{ending}"
            save(file) if save else frame.to_json(file, orient="records", lines=True)
        options |= {"outputs": "logp", "action_column": "actions"}
        return features(None, policy, folder, f"{folder}_out", **options)["policy_logp"].to_pylist()

    policy = Policy.from_checkpoint(case("box").path)
    return run


OLD_STACK = ["eps_id", "rewards", "new_obs", "unroll_id", "agent_index"]
NEW_STACK = ["eps_id", "rewards", "new_obs", "agent_id", "module_id", "weights_seq_no"]
OWN = ["eps_id", "t", "rewards", "new_obs", "terminateds", "agent_id"]


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv"])
def test_a_recording_in_plain_columns_has_raw_actions_and_a_users_table_has_not(logp, ending):
    raw, received = logp([], raw_actions=True), logp([])
    assert raw != received
    assert logp(OLD_STACK, NEW_STACK, ending=ending) == raw * 2
    assert logp(OWN, ending=ending) == logp(OLD_STACK, ending=ending, recording=False) == received


def test_actions_of_doubtful_origin_are_not_guessed(logp):
    with pytest.raises(InputError, match=r"0\.parquet is an RLlib recording.*1\.parquet is a plain table"):
        logp(OLD_STACK, OWN)
    with pytest.raises(InputError, match="--no-recording"):
        logp([*OWN, "action_logp"])
    assert logp(OLD_STACK, OWN, recording=True) == logp([], raw_actions=True) * 2


def test_minaris_padding_is_no_step(features, logs, tmp_path):
    episode = {"observations": [OBS] * 3, "actions": [1, 1, 0], "rewards": [1.0, 1.0, 0.0]}
    episode = pa.table(episode | {"terminations": [False, True, False], "truncations": [False] * 3})
    options = {"obs_column": "observations", "format": "parquet"}
    with pytest.raises(InputError, match="Minari"):
        features({"data/0/part-0.parquet": episode}, **options)
    table = features({"data/0/metadata.json": '{"id": 0, "total_steps": 2}'}, **options)
    assert table["rewards"].to_pylist() == [1, 1]
    assert (
        len(features({"own.parquet": episode[:2]}, input=logs / "own.parquet", output=tmp_path / "o", **options)) == 2
    )


def test_equal_rows_in_different_files_and_parts_draw_on_their_own(features, case, monkeypatch):
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 20)
    files = {f"{i}.parquet": rows(*[0] * 20) for i in range(5)}
    draws = features(files, case("box").path, outputs="sampled_action")["policy_sampled_action"].to_pylist()
    assert len({str(draws[i : i + 20]) for i in range(0, 100, 20)}) == 5
