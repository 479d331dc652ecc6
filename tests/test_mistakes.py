"""What people try first gets a message that says what to do, and harms nothing."""

import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pytest
from click.testing import CliRunner

from rl_preproc import InputError, OutputError, Policy, PolicyPreprocessor, PolicyTorchTrainer, record_gif
from rl_preproc.cli import main

FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 4)), columns=list("abcd"))
MISTAKES = {
    "from_checkpoint": lambda path: Policy(path),
    "has no order": lambda path: PolicyPreprocessor(path, set("abcd")),
    "transform_batch": lambda path: PolicyPreprocessor(path).transform(FRAME),
    "to_arrow": lambda path: PolicyPreprocessor(path).transform_batch(pl.DataFrame({"obs": [[0.0] * 4]})),
    "expected a dict": lambda path: PolicyTorchTrainer(print, preprocessor=PolicyPreprocessor(path), datasets=FRAME),
}


@pytest.mark.parametrize("advice", MISTAKES)
def test_a_wrong_kind_of_argument_gets_advice(case, advice):
    with pytest.raises(InputError, match=advice):
        MISTAKES[advice](case("ppo").path)


def test_no_file_of_another_kind_is_replaced_and_no_checkpoint_hidden(case, tmp_path):
    policy, table = Policy.from_checkpoint(case("cartpole").path), tmp_path / "rows.csv"
    table.write_text("kept")
    for write in (policy.export, lambda file: record_gif(policy, None, file)):
        with pytest.raises(OutputError, match="not replaced"):
            write(table)
    assert table.read_text() == "kept"
    with pytest.raises(OutputError, match="is an RLlib checkpoint"):
        policy.save(shutil.copytree(case("ppo").path, tmp_path / "checkpoint"))


def test_the_command_adds_up_repeated_options_and_says_what_differs(case, tmp_path):
    def features(*options):
        paths = case("ppo").path, str(tmp_path / "in.csv"), str(tmp_path / "out")
        return CliRunner().invoke(main, ["features", *paths, *options])

    FRAME.to_csv(tmp_path / "in.csv")
    assert "line 1, has ['', 'a', 'b', 'c', 'd']" in features().stderr
    assert features("--obs", "a,b", "--obs", "c,d", "--outputs", "action", "--outputs", "value").exit_code == 0
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["columns"][-2:] == [
        "policy_action",
        "policy_value",
    ]
    assert "outputs was ['action', 'value'], and is now ['action']" in features("--obs", "a,b,c,d").stderr
