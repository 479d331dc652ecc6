"""The code in the README and the docs runs."""

import re
import shlex
import shutil

import pyarrow.parquet as pq
import pytest
import ray
from click.testing import CliRunner
from commands import ROOT

from rl_preproc.cli import main

PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs(page, case, start_ray, tmp_path, monkeypatch):
    for folder, name in {
        "ppo": "cartpole",
        "lstm": "lstm_previous",
        "team": "team",
        "tune/a/checkpoint_0": "cartpole",
    }.items():
        shutil.copytree(case(name).path, tmp_path / "runs" / folder)
    (tmp_path / "runs/tune/a/result.json").write_text('{"training_iteration": 0, "episode_reward_mean": 9}\n')
    for folder, name in {"logs": "lstm_previous", "team_logs": "team"}.items():
        pq.write_to_dataset(case(name).golden, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    is_readme = page.name == "README.md"  # test_calm.py runs its program, in a process of its own.
    if not is_readme and re.search(r"import ray|from ray|rollouts\(|\.read\(", page.read_text("utf-8")):
        start_ray(2, namespace="docs")  # A new one, whose workers resolve relative paths here.
    else:
        ray.shutdown()
    for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python" and not is_readme:
            exec(code, {"__name__": "__main__"})
        for line in re.findall(r"^rl-preproc (.*)", code, re.MULTILINE):
            result = CliRunner().invoke(main, shlex.split(line))
            assert result.exit_code == 0, result.output


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", page.read_text("utf-8")):
            assert (page.parent / file).exists(), f"{page.name} links to {file}"
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / file).read_text("utf-8").lower()
