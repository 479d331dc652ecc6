"""The cache of recipes gives what a new recording would."""

import shutil
from pathlib import Path

import recipe_cache
from recipe_cache import copy_case


def test_a_case_is_recorded_once_and_no_test_can_harm_it(tmp_path, monkeypatch):
    first = copy_case("ppo", tmp_path / "first", tmp_path / "cache")
    shutil.rmtree(first.path)
    monkeypatch.delattr(recipe_cache, "record")
    second = copy_case("ppo", tmp_path / "second", tmp_path / "cache")
    assert second.golden == first.golden and Path(second.path, "algorithm_state.pkl").exists()


def test_what_a_killed_writer_left_is_recorded_again(case, tmp_path):
    (tmp_path / "cache/ppo/checkpoint").mkdir(parents=True)
    (tmp_path / "cache/ppo/checkpoint/half").touch()
    found = copy_case("ppo", tmp_path / "copy", tmp_path / "cache")
    assert found.golden == case("ppo").golden and not Path(found.path, "half").exists()
