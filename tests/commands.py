"""The installed command, and the project's scripts, as users run them."""

import contextlib
import io
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

from click.testing import CliRunner

from rl_preproc.cli import main

ROOT = Path(__file__).parents[1]
COMMAND = shutil.which("rl-preproc", path=Path(sys.executable).parent)


def run(*arguments, code=0, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout[-2000:] + done.stderr[-4000:]
    return done


@contextlib.contextmanager
def _own_surroundings(cwd):
    """Undo what a program changes in a process that it takes for its own."""
    before = os.getcwd()
    with mock.patch.dict(os.environ), mock.patch.object(sys, "path", list(sys.path)):
        os.chdir(cwd or before)
        try:
            yield
        finally:
            os.chdir(before)


def command(*arguments, code=0, cwd=None, env=None):
    """Run the command in this process, which saves seconds of imports. It uses the test's Ray, if there is one."""
    arguments = list(map(str, arguments))
    with _own_surroundings(cwd):
        result = CliRunner().invoke(main, arguments, env=env, catch_exceptions=False, prog_name="rl-preproc")
    assert result.exit_code == code, result.output[-4000:]
    assert "Traceback" not in result.stderr
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


def command_process(*arguments, **options):
    """Run the installed command: for signals, imports, and all that Ray or C++ code may print."""
    done = run(COMMAND, *arguments, **options)
    assert "Traceback" not in done.stderr
    return done


def script(path, *arguments, **options):
    return run(sys.executable, ROOT / path, *arguments, **options)


def example(name, *arguments):
    """What a short example prints. It runs in this process, and so on the warm workers of the test's Ray."""
    path = str(ROOT / "examples" / name)
    with mock.patch.object(sys, "argv", [path, *map(str, arguments)]), contextlib.redirect_stdout(io.StringIO()) as out:
        runpy.run_path(path, run_name="__main__")
    return out.getvalue()
