"""Record each recipe once, and keep it on disk for the other pytest worker and for later runs."""

import hashlib
import pickle
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

import recipes
from filelock import FileLock
from rllib_oracle import Case, record

from rl_preproc.verification import recording

TESTS = Path(__file__).parent
SOURCES = ("recipe_cache.py", "recipes.py", "rllib_oracle.py", "toy_envs.py", "user_classes.py", "user_models.py")
PACKAGES = ("ray", "torch", "gymnasium", "numpy", "pyarrow")


def _fingerprint():
    """Of all that decides what a recipe makes."""
    files = [Path(recording.__file__), *(TESTS / file for file in SOURCES)]
    parts = [sys.version, *map(version, PACKAGES), *(file.read_bytes() for file in files)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


CACHE = TESTS.parent / ".recipe_cache" / _fingerprint()


def copy_case(name, target, cache=CACHE):
    """The recipe's case, with its checkpoint copied into `target` so that no test can harm the cache."""
    folder = cache / name
    golden = folder / "golden.pickle"  # It appears last and at once, so a folder that has it is whole.
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if not golden.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            draft = folder / "golden.draft"
            draft.write_bytes(pickle.dumps(record(recipes.RECIPES[name](), folder).golden))
            draft.replace(golden)
    checkpoint = shutil.copytree(folder / "checkpoint", target / "checkpoint")
    return Case(str(checkpoint), pickle.loads(golden.read_bytes()))
