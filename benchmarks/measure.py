"""Time and peak memory, of a call or of a whole program. Linux only."""

import contextlib
import ctypes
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


def call(setup):
    """On one core, the best of up to three timings after a warm-up, with the memory that the first call adds."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    work = setup()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, began = _kilobytes("VmRSS"), time.perf_counter()
    result, first = work(), time.perf_counter() - began
    peak, timer = _kilobytes("VmHWM") - before, timeit.Timer(work, "gc.enable()")
    number = timer.autorange()[0] if first < 0.2 else 1
    seconds = min(timer.repeat(3 if first < 1 else 1, number)) / number
    os.sched_setaffinity(0, cores)
    return Measure(seconds, peak / 1024, result)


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
