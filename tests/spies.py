"""Watch and disturb the real runner inside Ray's workers, through files."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pyarrow as pa


def random_table(rows, width=4):
    values = pa.array(np.random.default_rng(0).standard_normal(rows * width, np.float32))
    return pa.table({"id": np.arange(rows), "obs": pa.FixedSizeListArray.from_arrays(values, width)})


def die(folder, times):
    """Kill this process, unless that has happened so many times already."""
    for index in range(times):
        try:
            Path(folder, f"killed-{index}").touch(exist_ok=False)
        except FileExistsError:
            continue
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


class Spy:
    def __init__(self, runner, folder, pause, kills):
        self.runner, self.folder, self.pause, self.kills = runner, Path(folder), pause, kills

    def lanes(self):
        return 1

    def _note(self, what, text):
        with (self.folder / f"{what}-{os.getpid()}").open("a") as file:
            file.write(text)

    def __setstate__(self, state):
        vars(self).update(state)
        self._note("unpacked", ".")

    def __call__(self, feed):
        die(self.folder, self.kills)
        time.sleep(self.pause)
        self._note("rows", f"{len(feed['obs'])} ")
        return self.runner(feed)


def spied(pre, folder, pause=0, kills=0):
    for program in pre.broadcast.value.programs.values():
        object.__setattr__(program, "runner", Spy(program.runner, folder, pause, kills))
    return pre


def rows_run(folder):
    return sum(int(count) for file in Path(folder).glob("rows-*") for count in file.read_text().split())
