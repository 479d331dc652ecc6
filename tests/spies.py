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


STEPS = {"episode_column": "e", "step_column": "t"}


def episode_table(lengths):
    table = random_table(sum(lengths)).append_column("e", [np.repeat(np.arange(len(lengths)), lengths)])
    return table.append_column("t", [np.concatenate(list(map(np.arange, lengths)))])


def collect(ds):
    return pa.concat_tables(ds.iter_batches(batch_size=None, batch_format="pyarrow"))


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
        self._note("gpu", os.environ.get("CUDA_VISIBLE_DEVICES", "") + " ")
        return self.runner(feed)


def spied(pre, folder, pause=0, kills=0):
    for program in pre.stage.programs.values():
        object.__setattr__(program, "runner", Spy(program.runner, folder, pause, kills))
    return pre


def rows_run(folder):
    return sum(int(count) for file in Path(folder).glob("rows-*") for count in file.read_text().split())
