"""Seeded damage to a checkpoint's files."""

import random

from rl_preproc import RLPreprocError


def count_refusals(files, load, rounds):
    """Damage one file at a time, and load. Any error that is not the package's own goes through."""
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        file = rng.choice(files)
        damaged = bytearray(whole := file.read_bytes())
        for _ in range(rng.choice([1, 1, 4])):
            damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        file.write_bytes(damaged[: rng.choice([len(damaged)] * 4 + [rng.randrange(len(damaged))])])
        try:
            load()
        except RLPreprocError:
            refused += 1
        file.write_bytes(whole)
    return refused
