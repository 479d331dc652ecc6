"""Time and peak memory, of a call or of a whole program. Linux only."""

import contextlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import NamedTuple

import psutil

COMMAND = shutil.which("rl-preproc", path=Path(sys.executable).parent)


class Measure(NamedTuple):
    seconds: float
    megabytes: float
    result: object = None


def _kilobytes(field):
    return next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)


def _time_call(setup, pipe):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    call = setup()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, began = _kilobytes("VmRSS"), time.perf_counter()
    result, first = call(), time.perf_counter() - began
    peak, timer = _kilobytes("VmHWM") - before, timeit.Timer(call, "gc.enable()")
    number = timer.autorange()[0] if first < 0.2 else 1
    pipe.send(Measure(min(timer.repeat(3 if first < 1 else 1, number)) / number, peak / 1024, result))


def call(setup):
    """The best of up to three timings after a warm-up, in a forked process, with the memory that the call adds."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_time_call, args=(setup, theirs))
    process.start()
    theirs.close()
    found = ours.recv()
    process.join()
    return found


def program(*arguments):
    """From start to exit, with the peak private memory of the process and all its children together."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                sizes = [one.memory_info() for one in (process, *process.children(recursive=True))]
                peak = max(peak, sum(size.rss - size.shared for size in sizes))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.5)
    if process.returncode:
        raise RuntimeError(f"{arguments} ended with {process.returncode}")
    return Measure(time.perf_counter() - began, peak / 2**20)
