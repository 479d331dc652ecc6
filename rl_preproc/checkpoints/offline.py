"""What an offline algorithm did to its data before the network saw it.

RLlib saves no learner pipeline, only the function that builds it. An online policy learns from what it did through
its saved env-to-module pipeline, so that pipeline is all of its input. An offline one need never have acted, and
its observations may have been changed where no saved pipeline shows it.
"""

from __future__ import annotations

import re

from rl_preproc.checkpoints.audit import Settings, class_path, is_rllibs
from rl_preproc.checkpoints.description import Part
from rl_preproc.checkpoints.inert import Record


def unsaved_step(config: Settings, acting_steps: list[Part]) -> str | None:
    """The setting through which training may have changed observations in a way that `acting_steps` do not."""
    if config.get("input_", config.get("input")) in (None, "sampler"):
        return None
    # A config's own class can override the method that builds the learner pipeline.
    for key in ("prelearner_class", "offline_data_class", "class"):
        if config.get(key) is not None and not is_rllibs(path := class_path(config[key])):
            return f"{'config class' if key == 'class' else key} ({path})"
    builder = config.get("_learner_connector")
    if builder is None:
        return None
    built = _classes_named(builder)
    twins = {_stem(part.name) for part in acting_steps}
    # Where the function's code is elsewhere, steps of the user's choosing are how they had RLlib act.
    if twins and all(_stem(name) in twins for name in built):
        return None
    return f"learner_connector ({', '.join(built) or 'a function'})"


def _stem(name: str) -> str:
    """What FrameStackingLearner and FrameStackingEnvToModule have in common."""
    return re.sub("Learner|EnvToModule|Connector", "", name.rpartition(".")[2])


def _classes_named(function: object) -> list[str]:
    """The capitalised names in the code of a function that was pickled by value."""
    if not isinstance(function, Record) or not function.name.endswith("._make_function") or not function.args:
        return []
    # A code object's tuples are its constants, the global names that it uses, and its variables.
    _, names, *_ = (field for field in function.args[0].args if isinstance(field, tuple))
    return [name for name in names if name[0].isupper() and not name.isupper()]
