"""What can be learned of a checkpoint, however little of it can be used."""

from __future__ import annotations

from collections.abc import Callable, Mapping


def learn(questions: Mapping[str, Callable[[], object]]) -> dict[str, object]:
    """The answers that there are. One that fails is left out, since reading the policy will say why."""
    facts: dict[str, object] = {}
    for name, ask in questions.items():
        try:
            answer = ask()
        except Exception:
            continue
        if isinstance(answer, str | int | float):
            facts[name] = answer
    return facts
