"""Files as people and RLlib save them."""

import bz2
import contextlib
import gzip
import json
import os
import pickle
from base64 import b64encode

import lz4.frame
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import recipes
import toy_envs
from commands import command
from ray import tune
from ray.data.extensions import ArrowTensorArray
from ray.rllib.offline.json_writer import JsonWriter
from ray.rllib.offline.offline_env_runner import OfflineSingleAgentEnvRunner
from ray.rllib.policy.sample_batch import SampleBatch
from rllib_oracle import LOGGED, SHARED, assert_matches, numbers, shared_files

from rl_preproc import InputError, Policy, generate_features

OBS = [[0.5, -1.25, 2.0, 0.125], [1.0, 0.25, -0.5, 1.234], [0.0, 1.5, 0.75, -2.0]]
CLEAN = "id,a,b,c,d,label,note\n007,0.5,-1.25,2,0.125,1,=x\n010,1,0.25,-0.5,1.234,0,\n123,0,1.5,0.75,-2,1,café\n"
COLUMNS = list("abcd")
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean.csv": CLEAN.encode(),
    "bom.csv": CLEAN.encode("utf-8-sig"),
    "crlf.CSV": CLEAN.replace("\n", "\r\n").encode(),
    "cr.csv": CLEAN.replace("\n", "\r").encode(),
    "packed.CSV.GZ": gzip.compress(CLEAN.encode(), mtime=0),
    "packed.csv.bz2": bz2.compress(CLEAN.encode()),
    "semicolons.csv": EUROPEAN.encode(),
    "tabs.tsv": CLEAN.replace(",", "\t").encode(),
    "title.csv": f"Export of a, b and more\n\n,,,,,,\n{CLEAN}".encode(),
    "empty_rows.csv": CLEAN.replace("\n010", "\n\n,,,,,,\n  \n010").encode() + b"\n\n",
    "trailing.csv": CLEAN.replace("\n", ",\n").encode(),
    "quoted.csv": "\n".join(",".join(f'"{x}"' for x in line.split(",")) for line in CLEAN.splitlines()).encode(),
}


@pytest.fixture
def policy(case):
    return Policy.from_checkpoint(case("ppo").path)


@pytest.fixture
def features(policy, tmp_path):
    """Writes the files into an input folder, and gives the result as a table."""

    def run(files, policy=policy, outputs="value", **options):
        for name, content in files.items():
            (file := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, pa.Table):
                pq.write_table(content, file)
            else:
                file.write_bytes(content.encode() if isinstance(content, str) else content)
        return pq.read_table(
            generate_features(policy, tmp_path / "in", tmp_path / "out", outputs=outputs, **options).path
        )

    return run


def assert_values(table, policy, obs=OBS):
    np.testing.assert_allclose(table["policy_value"], policy.predict(obs, "value")["value"], atol=1e-6)


@pytest.mark.parametrize("name", SAVED)
def test_a_csv_as_people_save_it_gives_the_clean_result(features, policy, name):
    table = features({name: SAVED[name]}, obs_column=COLUMNS)
    assert_values(table, policy)
    assert table.select(["id", "d", "label", "note"]).to_pydict() == {
        "id": ["007", "010", "123"],
        "d": [0.125, 1.234, -2.0],
        "label": [1, 0, 1],
        "note": ["=x", None, "café"],
    }
    assert table.column_names == ["id", *COLUMNS, "label", "note", "policy_value"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.csv", "a;b;c;d\n1,234;1;1;1\n", "'1,234'.*--decimal"),
        ("x.csv", "a;b;c;d\n0,5;1.234;1;1\n", "'1.234'.*thousands"),
        ("x.csv", 'a,b,c,d\n0.5,"1,234.5",1,1\n', "thousands"),
        ("x.csv", CLEAN.encode("cp1252"), "--encoding"),
        ("x.csv", CLEAN.encode("utf-16"), "--encoding"),
        ("x.csv", CLEAN + "Total,3\n", "'Total,3'"),
        ("x.csv", CLEAN.replace("1.5", "n.a."), "x.csv: column 'b'.*n.a."),
        ("x.csv", CLEAN.replace("-1.25", "(1.25)"), r"column 'b'.*\(1.25\)"),
        ("x.csv", CLEAN + "Total,1.5,0.5,2.25,0,2,\n", "starts with 'Total'"),
        ("x.jsonl", '{"a": NaN, "b": 1, "c": 1, "d": 1, "e": "NaN"}', "column 'a' has a null"),
        ("x.csv", "1,2,3,4\n", "no header has the column 'a'"),
        ("x.csv", "a,b,c,d,a\n1,2,3,4,5\n", "two columns 'a'"),
        ("x.csv", "a,b,c,d,policy_value\n1,2,3,4,5\n", "already has a column"),
        ("x.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-20], "x.csv.gz: cannot be read"),
        ("x.xlsx", b"PK", "cannot tell the format"),
        ("x.parquet", CLEAN, "cannot be read"),
        ("x.json", '[{"a": 1}]', "expected JSON Lines"),
        ("x.jsonl", '{"a": 1}\n{"a": ', "x.jsonl: cannot be read"),
    ],
)
def test_a_doubtful_file_is_named_with_its_cause_and_leaves_nothing(features, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        features({name: content}, obs_column=COLUMNS)
    assert not list(tmp_path.glob("out/*"))


def test_the_flags_settle_a_doubtful_file(features, policy):
    table = features(
        {"x.csv": "a;b;c;d;n\n1,234;1;1;1;é\n".encode("utf-16")}, obs_column=COLUMNS, decimal=",", encoding="utf-16"
    )
    assert_values(table, policy, [[1.234, 1, 1, 1]])


def test_types_are_chosen_over_all_files_and_change_no_value(features):
    head = "a,b,c,d,id,long,x\n"
    table = features(
        {"1.csv": head + "0,0,0,0,7,12345678901234567890,1\n", "2.csv": head + "0,0,0,0.5,007,1,1.5\n"},
        obs_column=COLUMNS,
    )
    assert table.select(["id", "long", "x"]).to_pydict() == {
        "id": ["7", "007"],
        "long": ["12345678901234567890", "1"],
        "x": [1, 1.5],
    }


def test_a_list_in_a_cell_comes_out_as_a_list(features, policy):
    table = features({"x.csv": pd.DataFrame({"obs": [OBS[0], np.array(OBS[1]), tuple(OBS[2])]}).to_csv()})
    assert_values(table, policy)
    assert table["obs"].to_pylist() == OBS


def test_a_long_cell_is_no_obstacle(features, policy):
    assert_values(features({"x.csv": pd.DataFrame({"obs": OBS, "note": "x" * 200_000}).to_csv()}), policy)


def test_json_lines_keep_their_text_and_their_late_fields(features, policy):
    rows = [{"obs": obs, "day": "2027-01-02", "infos": {}} for obs in OBS]
    rows[2]["late"] = {"id": "007"}
    table = features({"x.JSONL": ("\r\n\r\n".join(map(json.dumps, rows))).encode("utf-8-sig")})
    assert_values(table, policy)
    assert table["day"].to_pylist() == ["2027-01-02"] * 3
    assert table["late"].to_pylist() == [None, None, {"id": "007"}]


def test_parquet_keeps_folder_columns_and_sheds_rays_types(features, policy):
    obs = ArrowTensorArray.from_numpy(np.float32(OBS))
    files = {"day=01/a.parquet": pa.table({"obs": obs[:2]}), "day=02/a.parquet": pa.table({"obs": obs[2:], "x": [1]})}
    table = features(
        {
            **files,
            "_SUCCESS": b"",
            "README.md": b"hello",
        }
    )
    assert_values(table, policy)
    assert table.select(["day", "x"]).to_pydict() == {"day": ["01", "01", "02"], "x": [None, None, 1]}
    assert table["obs"].type == pa.fixed_shape_tensor(pa.float32(), [4])


def test_a_row_is_not_taken_for_a_header_of_numbers(features):
    table = features({"a.csv": ",0,1,2,3\nx,5,5,5,5\ny,3,2,1,0\nz,0,0,0,0\n"}, obs_column=list("0123"))
    assert table["0"].to_pylist() == [5, 3, 0]


@pytest.mark.parametrize("name", ["b.csv.zip", "b.xlsx", "b.txt", "part-00001"])
def test_a_file_that_may_hold_rows_is_skipped_only_on_request(features, name):
    files = {"a.csv": CLEAN, "notes.txt": "hello", name: CLEAN}
    with pytest.raises(InputError, match=f"{name}.*--format csv to skip it"):
        features(files, obs_column=COLUMNS)
    assert len(features(files, obs_column=COLUMNS, format="csv")) == 3


def test_bad_rows_name_their_file_or_are_kept_and_counted(features, policy, tmp_path):
    files = {"good.parquet": pa.table({"obs": OBS}), "worse.parquet": pa.table({"obs": [None, OBS[0], [np.nan] * 4]})}
    with pytest.raises(InputError, match=r"worse\.parquet: column 'obs'"):
        features(files)
    table = features(files, outputs="dist_inputs", on_bad_rows="null")
    assert [np.isnan(row).all() for row in table["policy_dist_inputs"].to_pylist()] == [False] * 3 + [True, False, True]
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["bad_rows"] == 2


def test_a_transposed_tensor_that_one_file_lacks_keeps_its_order(features, tmp_path):
    turned = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(18).reshape(3, 2, 3).transpose(0, 2, 1))
    files = {"a.parquet": pa.table({"obs": OBS, "turned": turned}), "b.parquet": pa.table({"obs": OBS})}
    with contextlib.suppress(pa.ArrowInvalid):  # pyarrow before 26 cannot read the second part's nulls.
        features(files)
    found = pq.ParquetFile(min(tmp_path.glob("out/*.parquet"))).read_row_group(0)["turned"].combine_chunks()
    assert found[:3] == turned


def test_vectors_that_may_be_null_are_lists_which_every_pyarrow_reads(features):
    vector = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((3, 2), np.float32))
    nested = pa.StructArray.from_arrays([vector.storage, [1, 2, 3]], ["v", "n"])
    files = {
        "a.parquet": pa.table({"obs": OBS, "in_both": vector, "in_one": vector, "nested": nested}),
        "b.parquet": pa.table({"obs": [None, *OBS[1:]], "in_both": vector, "nested": [{"n": 0}] * 3}),
    }
    table = features(files, outputs="probs", on_bad_rows="null").flatten()
    assert table["in_both"].type == vector.type
    assert table["in_one"].to_pylist() == table["nested.v"].to_pylist() == [[1, 1]] * 3 + [None] * 3
    assert all(pa.types.is_large_list(table[name].type) for name in ("in_one", "nested.v"))


@pytest.mark.parametrize(
    "files",
    [{"x.csv": "obs\n"}, {"x.csv": ""}, {"x.jsonl": "\n"}, {"x.parquet": pa.table({"obs": OBS})[:0]}],
)
def test_empty_input_gives_an_empty_table_with_the_outputs_types(features, files):
    table = features(files, outputs=["action", "dist_inputs"])
    assert (len(table), table.column_names) == (0, ["obs", "policy_action", "policy_dist_inputs"])
    assert table.schema.types[1:] == [pa.int64(), pa.fixed_shape_tensor(pa.float32(), [3])]


@pytest.mark.parametrize("name", ["lstm_previous", "team_lstm"])
def test_episodes_may_lie_across_files(features, case, name, monkeypatch):
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 5)
    golden = case(name).golden
    uuids = pa.array([episode.to_bytes(16, "big") for episode in golden["episode_id"].to_pylist()], pa.uuid())
    golden = golden.set_column(0, "episode_id", uuids)
    files = {f"{i}.parquet": golden.take(np.arange(i, len(golden), 3)[::-1]) for i in range(3)}
    agents = {"agent_column": "agent_id"} if "team" in name else {}
    outputs = ["action"] if agents else ["action", "dist_inputs", "value"]
    table = features(files, case(name).path, outputs, **LOGGED, **agents)
    assert len(table) == len(golden)
    assert_matches(table)


@pytest.mark.parametrize("episodes", [True, False], ids=["episodes", "columns"])
def test_the_command_reads_rllibs_own_recordings(case, ray2, tmp_path, episodes):
    case("box")  # Recording it would add to the log.
    config = recipes.RECIPES["box"]().offline_data(output=f"{tmp_path}/in", output_write_episodes=episodes)
    tune.register_env("recorded", toy_envs.SpaceEnv)
    runner = OfflineSingleAgentEnvRunner(config=config.environment("recorded"))
    toy_envs.LOG.clear()
    for _ in range(2):  # The second call goes on in the middle of an episode.
        runner.sample(num_timesteps=20)
        runner._samples.clear()
    command(
        "features",
        case("box").path,
        tmp_path / "in",
        tmp_path / "out",
        "--outputs",
        "value,logp",
        "--action",
        "actions",
    )
    table, log = pq.read_table(tmp_path / "out"), sorted(toy_envs.LOG, key=lambda row: row["obs"][0])
    table = table.take(np.argsort([row[0] for row in numbers(table["obs"])]))
    assert len(table) == len(log)
    assert_values(table, Policy.from_checkpoint(case("box").path), [row["obs"] for row in log])
    assert not episodes or table["t"].to_pylist() == [row["t"] for row in log]
    with pytest.raises(InputError, match=r"applied twice.*--raw-recording"):
        generate_features(case("filtered").path, tmp_path / "in", tmp_path / "filtered")


def test_the_command_reads_sample_batches(case, policy, tmp_path):
    writer = JsonWriter(str(tmp_path / "in"), compress_columns=["obs"])
    for _ in range(2):
        writer.write(SampleBatch(obs=np.float32(OBS), t=np.arange(3), infos=[{}] * 3))
    command("features", case("ppo").path, tmp_path / "in", tmp_path / "out", "--outputs", "value")
    assert_values(pq.read_table(tmp_path / "out"), policy, OBS * 2)


def test_a_recordings_pickle_runs_no_code(features, tmp_path):
    bomb = type("Bomb", (), {"__reduce__": lambda _: (os.mkdir, (str(tmp_path / "ran"),))})()
    packed = b64encode(lz4.frame.compress(pickle.dumps(bomb))).decode()
    with pytest.raises(InputError, match="expected a numeric array"):
        features({"x.parquet": pa.table({"eps_id": ["a"], "obs": [packed]})})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_the_command_reads_text_files(case, policy, tmp_path, kind):
    content = EUROPEAN if kind == "csv" else pd.DataFrame(OBS, columns=COLUMNS).to_json(orient="records", lines=True)
    (tmp_path / f"x.{kind}").write_text(content, "utf-8")
    done = command(
        "features", case("ppo").path, f"x.{kind}", "out", "--obs", "a,b,c,d", "--outputs", "value", cwd=tmp_path
    )
    assert done.stdout.startswith("Wrote 3 rows") and not done.stderr
    assert_values(pq.read_table(tmp_path / "out"), policy)


@pytest.mark.parametrize("file", shared_files("public/recordings/*"))
def test_public_recordings_give_a_row_for_each_step(file, tmp_path):
    if file.suffix == ".parquet":
        steps = pq.read_metadata(file).num_rows
    else:
        steps = sum(np.size(json.loads(line)["t"]) for line in file.read_text().splitlines())
    policy = Policy.from_checkpoint(SHARED / "checkpoints" / f"ppo_{file.name.split('_')[0]}" / "checkpoint")
    table = pq.read_table(generate_features(policy, file, tmp_path, outputs="value").path)
    assert len(table) == steps
    assert_values(table, policy, numbers(table["obs"]))
