"""`best_checkpoint` on real Tune runs."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import recipes
from commands import command
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from rllib_oracle import SHARED

from rl_preproc import CheckpointError, InputError, Policy, best_checkpoint, plot_learning_curves, rank_checkpoints

shares_grid = pytest.mark.xdist_group("grid")  # So that one pytest worker runs the grid.

NAN = float("nan")
# Checkpoints are saved at iterations 2, 4 and 6. Trial 1 ends best, and trial 0 peaks where none is saved.
SCORES = {0: [0, 5, 99, 8, 0, 1], 1: [0, NAN, 0, 2, 0, 7]}
METRIC = "mine/score"


class Scores(RLlibCallback):
    def on_train_result(self, *, algorithm, result, **kwargs):
        result["mine"] = {"score": SCORES[algorithm.config.seed][result["training_iteration"] - 1]}


def _tune(trainable, config, folder, iterations, frequency=0):
    saving = tune.CheckpointConfig(checkpoint_frequency=frequency)
    run = tune.RunConfig(
        "run", str(folder), stop={"training_iteration": iterations}, checkpoint_config=saving, verbose=0
    )
    return tune.Tuner(
        trainable, param_space=config, run_config=run, tune_config=tune.TuneConfig(reuse_actors=False)
    ).fit()


@pytest.fixture(scope="module")
def _grids():
    return []


@pytest.fixture
def grid(_grids, ray2, tmp_path_factory):
    if not _grids:
        config = recipes.RECIPES["ppo"]().callbacks(Scores).debugging(seed=tune.grid_search([0, 1]))
        config.training(train_batch_size_per_learner=32, minibatch_size=32, num_epochs=1)
        _grids.append(_tune("PPO", config, tmp_path_factory.mktemp("tune"), 6, frequency=2))
    return _grids[0]


@pytest.fixture
def moved(grid, tmp_path):
    return Path(shutil.copytree(grid.experiment_path, tmp_path / "moved"))


def scores(run, **options):
    return [(one.score, one.iteration) for one in rank_checkpoints(run, METRIC, **options)]


@shares_grid
def test_checkpoints_are_ranked_by_their_own_iteration(grid, moved):
    for run in (grid, grid.experiment_path, moved, moved.as_uri()):
        assert scores(run) == [(8, 4), (7, 6), (5, 2), (2, 4), (1, 6)]
    assert scores(grid, mode="min")[0] == (1, 6)
    best = best_checkpoint(moved, METRIC)
    assert Path(best.path) == moved / best.trial / "checkpoint_000001"
    assert scores(moved / best.trial) == scores(grid[0]) == [(8, 4), (5, 2), (1, 6)]
    assert Policy.from_checkpoint(best).fingerprint == Policy.from_checkpoint(best.path).fingerprint


@shares_grid
def test_a_pruned_and_interrupted_run_gives_what_is_whole(moved):
    first, second = sorted(moved.glob("PPO_*"))
    shutil.rmtree(first / "checkpoint_000000")
    (first / "checkpoint_000001/algorithm_state.pkl").unlink()
    os.truncate(second / "result.json", (second / "result.json").stat().st_size - 50)
    (first / "result.json").unlink()
    (moved / "PPO_pending").mkdir()
    for file in moved.glob("*.*"):
        file.unlink()
    assert scores(moved) == [(2, 4), (1, 6)]


@shares_grid
def test_an_iteration_that_ran_twice_gives_each_checkpoint_its_own_result(moved):
    trial = min(moved.glob("PPO_*"))
    shutil.copytree(trial / "checkpoint_000001", trial / "checkpoint_000003")
    with (trial / "result.json").open("a") as log:
        log.write('{"training_iteration": 4, "mine": {"score": 3}}\n')
    found = {Path(one.path).name[-1]: one.score for one in rank_checkpoints(trial, METRIC)}
    assert found == {"0": 5, "1": 8, "2": 1, "3": 3}


@pytest.mark.parametrize("ahead", [-1, 0, 1])
@shares_grid
def test_a_name_that_a_callback_logged_does_not_outrank_the_checkpoints_counter(moved, ahead):
    expected = scores(moved)
    for log in moved.glob("*/result.json"):
        rows = [json.loads(line) for line in log.read_text().splitlines()]
        for index, row in enumerate(rows):
            row["checkpoint_dir_name"] = f"checkpoint_{index + ahead:06d}"
        log.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert scores(moved) == expected


@shares_grid
def test_what_cannot_be_ranked_says_why(moved, tmp_path):
    with pytest.raises(InputError, match="nearest keys are: mine/score"):
        best_checkpoint(moved, "score")
    with pytest.raises(CheckpointError, match="not a Tune run"):
        best_checkpoint(tmp_path / "nowhere")
    for checkpoint in moved.glob("*/checkpoint_*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(CheckpointError, match="checkpoint_frequency"):
        best_checkpoint(moved)


@shares_grid
def test_a_run_is_a_source_and_the_choice_is_said(moved, caplog, tmp_path):
    best = best_checkpoint(moved)
    assert Policy.from_checkpoint(moved).fingerprint == Policy.from_checkpoint(best).fingerprint
    assert best.path in caplog.text
    assert command("best", moved).stdout == best.path + "\n"
    assert json.loads(command("best", moved, "--metric", METRIC, "--mode", "min", "--json").stdout)["score"] == 1
    (axes,) = plot_learning_curves(moved, tmp_path / "curves.png", METRIC).axes
    assert axes.lines[0].get_markevery() == [False, True] * 3
    assert axes.lines[-1].get_xydata().tolist() == [[4, 8]]


@pytest.mark.parametrize("starts_bare", [False, True])
def test_a_function_that_reports_an_old_stack_algorithm(ray2, tmp_path, starts_bare):
    def trainable(_):
        if starts_bare:
            tune.report({"episode_reward_mean": 99})
        algo = recipes.old()().build_algo()
        for score in (3, 9, 4):
            algo.train(), algo.train()
            with tempfile.TemporaryDirectory() as folder:
                algo.save(folder)
                tune.report({"episode_reward_mean": score}, checkpoint=tune.Checkpoint.from_directory(folder))

    grid = _tune(trainable, {}, tmp_path, 9)
    from_json = best_checkpoint(grid)
    Path(grid[0].path, "result.json").unlink()
    for best in (from_json, best_checkpoint(grid)):
        assert (best.score, Path(best.path).name) == (9, "checkpoint_000001")


@pytest.mark.skipif(not SHARED.exists(), reason="needs the reference checkpoints")
def test_the_reference_experiment():
    folder = SHARED / "checkpoints/tune_experiment"
    expected, best = json.loads((folder / "case.json").read_text()), best_checkpoint(folder / "experiment")
    assert (Path(best.path), best.score) == (folder / expected["best_checkpoint"], expected["best_value"])
