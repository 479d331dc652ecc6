"""Options that several commands share."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rl_preproc.cli.space_flags import parse_space


def split(ctx: Any, option: Any, texts: tuple[str, ...]) -> list[str]:
    return [name.strip() for text in texts for name in text.split(",")]


def _classes(ctx: click.Context, option: Any, pairs: tuple[str, ...]) -> dict[str, type]:
    classes = {}
    for pair in pairs:
        saved, _, target = pair.partition("=")
        module, _, name = target.partition(":")
        try:
            classes[saved] = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise click.BadParameter(f"expected SAVED_NAME=module:Class, got {pair!r} ({error})") from error
    return classes


def _config(ctx: click.Context, option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    try:
        return json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"expected a JSON object or the path of a file with one ({error})") from error


def _space(ctx: click.Context, option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    try:
        return parse_space(text)
    except (SyntaxError, ValueError, TypeError, AssertionError) as error:
        raise click.BadParameter(f"expected a space such as 'Box(-1, 1, (3,))' or 'Discrete(2)' ({error})") from error


def _trust(ctx: Any, option: Any, trusted: bool) -> bool:
    if trusted:
        sys.path.append("")  # As in a script, the user's files may lie in the working folder.
    return trusted


def stacked(*options: Callable[..., Any]) -> Callable[..., Any]:
    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
outputs = click.option(
    "--outputs",
    default=["action"],
    multiple=True,
    callback=split,
    metavar="NAME[,NAME...]",
    show_default=True,
    help="See `inspect`.",
)
device = click.option("--device", default="cpu", show_default=True, help="cpu or cuda.")
given = stacked(
    click.option("--config", callback=_config, metavar="JSON|FILE", help="For an old checkpoint that lacks it."),
    click.option("--observation-space", callback=_space, metavar="SPACE", help="Likewise: 'Box(-1, 1, (3,))'."),
    click.option("--action-space", callback=_space, metavar="SPACE", help="Likewise: 'Discrete(2)'."),
)
loading = stacked(
    click.option("--module-id", help="The module, where the checkpoint has several."),
    click.option("--agent-id", help="The agent, where filters or spaces differ by agent."),
    click.option(
        "--trust-code", is_flag=True, is_eager=True, callback=_trust, help="Run the checkpoint's own classes."
    ),
    click.option(
        "--class",
        "classes",
        multiple=True,
        callback=_classes,
        metavar="SAVED=module:Class",
        help="Replace a moved class.",
    ),
    click.option("--accept-empty-filter", is_flag=True, help="Accept a filter that was saved with no samples."),
    click.option("--skip-connectors", is_flag=True, help="Accept a policy whose connectors were not saved."),
    click.option("--dict-order", type=click.Choice(["sorted", "space"]), help="Of an old-stack Dict, if unsorted."),
    click.option(
        "--normalize-actions/--no-normalize-actions", default=None, help="For a module saved without its algorithm."
    ),
    given,
)


def keep_ray_local(address: str | None = None) -> None:
    """Unless a cluster is named, confine Ray to loopback. It reads this when it is imported."""
    if not (address or os.environ.get("RAY_ADDRESS")):
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
