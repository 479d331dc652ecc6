"""Start one of the programs here: its command, its Ray and its output folder. Copy it along with them."""

import json
import logging
import os
import re
from pathlib import Path
from typing import Any

import click
import ray
from pyarrow import fs

from rl_preproc import RLPreprocError

SETTINGS = "settings.json"


def absolute(path: str) -> str:
    """Ray's workers have another working folder."""
    return path.rstrip("/") if "://" in path else Path(path).expanduser().resolve().as_posix()


def claim(output: str, settings: dict[str, Any]) -> tuple[str, str]:
    """Ray's storage path and run name for the folder. Its checkpoints are resumed, so they must be this job's."""
    run = absolute(output)
    files, root = fs.FileSystem.from_uri(run) if "://" in run else (fs.LocalFileSystem(), run)
    paths = [entry.path for entry in files.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))]
    if any(re.search(r"/checkpoint_\d", path.removeprefix(root)) for path in paths):
        if f"{root}/{SETTINGS}" not in paths:
            raise click.UsageError(f"{run} holds another program's checkpoints; choose another --output.")
        with files.open_input_stream(f"{root}/{SETTINGS}") as stream:
            earlier = json.loads(stream.read())
        for name, value in settings.items():
            if earlier.get(name) != value:
                raise click.UsageError(
                    f"{run} holds a run whose {name} is {earlier.get(name)!r}, not {value!r}; choose another --output."
                )
    else:
        files.create_dir(root)
        with files.open_output_stream(f"{root}/{SETTINGS}") as stream:
            stream.write(json.dumps(settings, indent=1).encode())
    storage, _, name = run.rpartition("/")
    return storage, name


def connect() -> None:
    """Join RAY_ADDRESS or start Ray, without its running commentary. Failures still arrive as exceptions."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(logging_level="ERROR", runtime_env={"worker_process_setup_hook": lambda: logging.disable(logging.ERROR)})
    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)


class Command(click.Command):
    """A command that shows its defaults, and prints the user's mistakes without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["show_default"] = True

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RLPreprocError as error:
            raise click.ClickException(str(error)) from error
        except FileNotFoundError as error:
            raise click.ClickException(f"cannot find a file: {error}") from error
