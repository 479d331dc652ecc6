"""Kill the `features` command at random, and compare its result with an undisturbed one."""

import contextlib
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import measure
import numpy as np
import psutil
import pyarrow.parquet as pq
import tables

RECURRENT = ["--episode", "episode_id", "--step", "t"]


def kill_at_random(command, output, rng):
    """Run the command, and once it is at work kill workers and then its driver. Gives the kills of each kind."""
    killed = {"worker": 0, "driver": 0}
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        before = set(output.glob("_unfinished/*/*"))
        while (
            driver.poll() is None
            and {file for file in output.glob("_unfinished/*/*") if file.name != "claim"} <= before
        ):
            time.sleep(0.02)
        family = []
        for kind in ["worker"] * rng.randrange(4) + ["driver"]:
            time.sleep(rng.uniform(0, 1.2))
            with contextlib.suppress(psutil.Error, IndexError):
                family = driver.children(recursive=True)
                busy = [one for one in family if one.cmdline()[:1] and one.cmdline()[0].startswith("ray::_call")]
                if driver.poll() is None:
                    (rng.choice(busy) if kind == "worker" else driver).kill()
                    killed[kind] += 1
    for process in psutil.wait_procs(family, timeout=2)[1]:  # Ray's agents outlive a killed driver.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return killed


def kills(work, count):
    rng, total, output = random.Random(0), {"worker": 0, "driver": 0}, work / "killed"
    jobs = [
        ("default", tables.plain_files(work / "rows16000000", 16 * 10**6), []),
        ("lstm", tables.episode_files(work / "episodes2000000", 2 * 10**6), RECURRENT),
    ]
    for number, (policy, source, flags) in enumerate(jobs, 1):
        command = [measure.COMMAND, "features", work / policy, source, output, "--outputs", "sampled_action", *flags]
        command += ["--engine", "ray"]
        measure.program(*command)
        expected = pq.read_table(output).sort_by("id")
        assert np.array_equal(expected["id"], np.arange(len(expected)))
        while sum(total.values()) < count * number / len(jobs):
            shutil.rmtree(output)
            while not (output / "_manifest.json").exists() and sum(total.values()) < count * number / len(jobs):
                total = {kind: total[kind] + n for kind, n in kill_at_random(command, output, rng).items()}
            measure.program(*command)
            if pq.read_table(output).sort_by("id") != expected:
                sys.exit(f"With the {policy} policy, the result differs from the undisturbed one.")
        shutil.rmtree(output)
    print(f"{total['driver']} drivers and {total['worker']} workers killed; every result equals the undisturbed one.")


@click.command(help=__doc__)
@click.option("--kills", "count", default=50)
@click.option("--work", type=Path, help="Where checkpoints and tables are kept between runs.")
def main(count, work):
    with tempfile.TemporaryDirectory() as scratch:
        work = (work or Path(scratch)).resolve()
        measure.program(sys.executable, Path(__file__).with_name("policies.py"), work)
        kills(work, count)


if __name__ == "__main__":
    main()
