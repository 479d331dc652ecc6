"""Start one of the programs here: its command and its output folder. Copy it along with them."""

import json
import re
from pathlib import Path
from typing import Any

import click
from pyarrow import fs
from ray.exceptions import RayTaskError

from rl_preproc import RLPreprocError

SETTINGS = "settings.json"


def absolute(path: str) -> str:
    """Ray's workers have another working folder."""
    return path.rstrip("/") if "://" in path else Path(path).expanduser().resolve().as_posix()


def filesystem(path: str) -> tuple[fs.FileSystem, str]:
    path = absolute(path)
    return fs.FileSystem.from_uri(path) if "://" in path else (fs.LocalFileSystem(), path)


def listing(files: fs.FileSystem, root: str) -> list[str]:
    return [entry.path for entry in files.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))]


def claim(output: str, settings: dict[str, Any]) -> tuple[str, str]:
    """Ray's storage path and run name for the folder. Its checkpoints are resumed, so they must be this job's."""
    run = absolute(output)
    files, root = filesystem(run)
    paths = listing(files, root)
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


class Command(click.Command):
    """A command that shows its defaults, and prints the user's mistakes without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings["show_default"] = True

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RLPreprocError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error  # Without the worker's traceback.
            raise click.ClickException(str(cause)) from error
        except FileNotFoundError as error:
            raise click.ClickException(f"cannot find a file: {error}") from error
