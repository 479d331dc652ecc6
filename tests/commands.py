"""The installed command, and the project's scripts, as users run them."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
COMMAND = shutil.which("rl-preproc", path=Path(sys.executable).parent)


def run(*arguments, code=0, **options):
    done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, **options)
    assert done.returncode == code, done.stdout[-2000:] + done.stderr[-4000:]
    return done


def command(*arguments, **options):
    done = run(COMMAND, *arguments, **options)
    assert "Traceback" not in done.stderr
    return done


def script(path, *arguments, **options):
    return run(sys.executable, ROOT / path, *arguments, **options)
