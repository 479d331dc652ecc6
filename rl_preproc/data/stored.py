"""The folder that a preprocessor is stored in.

`preprocessor.json` holds a policy's step, or under "steps" a Chain's list of them, of other steps and of inner
Chains. Policies are data in folders of their own. Any other step is a pickle.
"""

from __future__ import annotations

import hashlib
import json
import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

import ray
from ray import cloudpickle
from ray.data import Preprocessor

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.stored_index import FORMAT_VERSION, INDEX, Entry, flattened, part_names, read_index
from rl_preproc.errors import CheckpointError, OutputError, UnsupportedError, UntrustedCodeError
from rl_preproc.policy.policy import Policy
from rl_preproc.storage import Location
from rl_preproc.tables.options import FIRST_OPTIONS, ColumnOptions, stored_settings


@dataclass(frozen=True)
class PolicyStep:
    policies: dict[str | None, Policy]
    options: ColumnOptions


Step: TypeAlias = "PolicyStep | list[Step] | Preprocessor"  # A list stands for a Chain.
_Parts: TypeAlias = dict[str, Policy | bytes]  # What the entries refer to, by its name in the folder.


def write(step: Step, root: Location) -> None:
    """An earlier Chain in the folder stays whole until the index changes, since its parts are named by content."""
    if root.is_file():
        raise OutputError(f"{root} is a file; pass a folder.")
    parts: _Parts = {}
    index = _lone_index(step, parts) if isinstance(step, PolicyStep) else _chain_index(step, parts)
    earlier = _earlier_parts(root)
    for name, part in parts.items():
        if isinstance(part, Policy):
            part.save(root / name)
        else:
            (root / name).replace(part)
    (root / INDEX).replace(json.dumps(index, indent=1).encode())
    for name in earlier - parts.keys():
        (root / name).delete()


def _lone_index(step: PolicyStep, parts: _Parts) -> Entry:
    entry = _policy_entry(step)
    parts.update(zip(part_names(entry), step.policies.values()))
    first_release_reads_it = entry["settings"].keys() <= FIRST_OPTIONS
    return {"format_version": 1 if first_release_reads_it else FORMAT_VERSION, **entry}


def _chain_index(step: Step, parts: _Parts) -> Entry:
    return {"format_version": FORMAT_VERSION, **_encode(step, parts)}


def _policy_entry(step: PolicyStep) -> Entry:
    return {"agents": list(step.policies), "settings": stored_settings(step.options, FIRST_OPTIONS)}


def _encode(step: Step, parts: _Parts) -> Entry:
    if isinstance(step, list):
        return {"steps": [_encode(inner, parts) for inner in step]}
    if isinstance(step, PolicyStep):
        folders = [f"policy-{policy.fingerprint[:16]}" for policy in step.policies.values()]
        parts.update(zip(folders, step.policies.values()))
        return _policy_entry(step) | {"folders": folders}
    label = type(step).__name__
    try:
        content = cloudpickle.dumps(step)
    except Exception as error:
        raise UnsupportedError(
            f"the step {label} cannot be pickled ({error}). Keep files, locks and Datasets out of its attributes."
        ) from error
    name = _pickle_name(content)
    parts[name] = content
    return {"class": label, "pickle": name, "ray_version": ray.__version__}


def _pickle_name(content: bytes) -> str:
    return f"step-{hashlib.sha256(content).hexdigest()[:16]}.pkl"


def _earlier_parts(root: Location) -> set[str]:
    with suppress(CheckpointError), decoding.reading(root):  # Without a sound index, nothing is known to be ours.
        return {name for entry in flattened(read_index(root)) for name in part_names(entry)}
    return set()


def read(root: Location, device: str, trust_code: bool) -> Step:
    with decoding.reading(root / INDEX):
        index = read_index(root)
        pickled = [entry["class"] for entry in flattened(index) if "pickle" in entry]
        if pickled and not trust_code:
            raise UntrustedCodeError(
                f"{root} holds a Chain with pickled steps ({', '.join(pickled)}), and loading those runs code. "
                "If you trust the folder, pass trust_code=True."
            )
        return _decode(index, root, device)


def _decode(entry: Entry, root: Location, device: str) -> Step:
    if "steps" in entry:
        return [_decode(inner, root, device) for inner in entry["steps"]]
    parts = [root / name for name in part_names(entry)]
    if "pickle" in entry:
        return _unpickle(parts[0], entry)
    if unknown := entry["settings"].keys() - vars(ColumnOptions()).keys():
        raise UnsupportedError(f"{root} uses the option {min(unknown)} of a later release. Upgrade rl-preproc.")
    policies = [Policy.from_checkpoint(folder, device=device) for folder in parts]
    return PolicyStep(dict(zip(entry["agents"], policies, strict=True)), ColumnOptions(**entry["settings"]))


def _unpickle(file: Location, entry: Entry) -> Preprocessor:
    content = decoding.read_bytes(file)
    if _pickle_name(content) != file.name:
        raise CheckpointError(f"{file} is damaged. Copy or save the Chain again.")
    try:
        return pickle.loads(content)
    except Exception as error:
        raise CheckpointError(
            f"cannot unpickle the step {entry['class']} in {file} ({type(error).__name__}: {error}). Make its class "
            f"importable here, and use the Python and the Ray ({entry['ray_version']}) that stored it."
        ) from error
