"""What `verify` found."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass

from rl_preproc.checkpoints.description import AgentID

_NUMBERS_SHOWN = 8


@dataclass(frozen=True)
class Difference:
    """How one output compares, and its worst row: the furthest of the wrong ones, or of all if none is wrong."""

    rows: int
    wrong_rows: int
    largest: float
    episode: int
    step: int
    agent: AgentID | None
    ours: list[float]
    rllib: list[float]

    @property
    def where(self) -> str:
        agent = "" if self.agent is None else f", agent {self.agent!r}"
        return f"episode {self.episode}, step {self.step}{agent}"


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true only if every compared row matched.

    Attributes:
        rows: How many actions RLlib took, counting each agent's.
        episodes: How many it played.
        differences: For each output that was compared, its largest difference and where that is.
        ties: Rows whose actions differ only where a discrete part's top two logits tie. They count as matches.
        not_compared: Outputs that only one side gave, for some or all rows, and modules that act at random.
        ray_version: The Ray that played.
    """

    rows: int
    episodes: int
    differences: dict[str, Difference]
    ties: int
    not_compared: list[str]
    ray_version: str

    @property
    def ok(self) -> bool:
        return self.rows > 0 and not any(one.wrong_rows for one in self.differences.values())

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "Same as" if self.ok else "MISMATCH with"
        lines = [f"{verdict} RLlib {self.ray_version} on {self.rows} rows of {self.episodes} episodes."]
        lines.append(f"{'output':12} {'wrong rows':>10}  largest difference")
        for name, one in self.differences.items():
            where = f" at {one.where}" if one.largest else ""
            lines.append(f"{name:12} {one.wrong_rows:10}  {one.largest:.2g}{where}")
            if one.wrong_rows:
                lines += [f"{'':24} ours  {_short(one.ours)}", f"{'':24} RLlib {_short(one.rllib)}"]
        if self.ties:
            lines.append(f"In {self.ties} rows the top two logits tied, and either action counts.")
        if self.not_compared:
            lines.append(f"Not compared: {', '.join(self.not_compared)}.")
        return "\n".join(lines)

    def to_json(self) -> str:
        """Numbers that are not finite become null."""
        return json.dumps(_finite({"ok": self.ok, **asdict(self)}), indent=1, default=str)


def _short(numbers: list[float]) -> str:
    more = " ..." if len(numbers) > _NUMBERS_SHOWN else ""
    return " ".join(f"{x:.7g}" for x in numbers[:_NUMBERS_SHOWN]) + more


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    is_infinite = isinstance(value, float) and not math.isfinite(value)
    return None if is_infinite else value
