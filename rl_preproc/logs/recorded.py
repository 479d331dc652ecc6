"""What it means for a job that its input is one of RLlib's recordings."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from rl_preproc.errors import InputError
from rl_preproc.logs.readers import Source, recordings
from rl_preproc.policy.policy import Policy
from rl_preproc.tables.stage import Stage


def _is_recording(source: Source) -> bool:
    if source.options.recording is not None:
        return source.options.recording
    return source.is_packed or recordings.has_recorded_columns(source.schema.names)


def fit_stage(stage: Stage, policies: Iterable[Policy], sources: list[Source], raw_recording: bool) -> Stage:
    """The stage as these files need it, unless they would get a step twice."""
    if not raw_recording:
        _require_raw_observations(policies, sources)
    return _with_recorded_actions(stage, sources)


def _require_raw_observations(policies: Iterable[Policy], sources: list[Source]) -> None:
    recording = next(filter(_is_recording, sources), None)
    changing = [name for policy in policies for name in policy.description.steps_that_change_recordings]
    if recording and changing:
        raise InputError(
            f"{recording.file} is an RLlib recording. RLlib records observations after its connectors, so this "
            f"policy's {changing[0]} may be applied twice. If the recording was made without such connectors, pass "
            "raw_recording=True (--raw-recording)."
        )


def _with_recorded_actions(stage: Stage, sources: list[Source]) -> Stage:
    """RLlib records actions before unsquashing, whereas other logs hold what the env received."""
    options = stage.options
    unsquashes = any(program.unsquashed for program in stage.programs.values())
    if options.raw_actions or not unsquashes or options.action_column not in recordings.ACTION_COLUMNS:
        return stage
    recorded = [source for source in sources if source.rows and _is_recording(source)]
    plain = [source for source in sources if source.rows and not _is_recording(source)]
    if recorded and plain:
        raise InputError(
            f"{recorded[0].file} is an RLlib recording, whose actions are not yet unsquashed, but {plain[0].file} is "
            "a plain table. Run them as separate jobs, or say that all are alike with --recording or --no-recording."
        )
    for source in plain:
        if source.options.recording is None and recordings.may_be_recorded(source.schema.names):
            raise InputError(
                f"{source.file} has only some columns of an RLlib recording. Pass --recording if RLlib wrote its "
                "actions, which are then not yet unsquashed, or --no-recording if they are as the env received them."
            )
    return dataclasses.replace(stage, options=dataclasses.replace(options, raw_actions=bool(recorded)))
