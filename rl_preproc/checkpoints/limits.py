"""How large a checkpoint may be. Each limit lies far above real use and keeps a refusal quick."""

from rl_preproc.errors import CheckpointError

FILE_BYTES = 4 * 2**30
PICKLE_INSTRUCTIONS = 3_000_000
DECOMPRESSED_BYTES = 256 * 2**20
NESTING = 32
SETTING_VALUES = 20_000
SPACE_VALUES = 2**25
HISTORY_STEPS = 1024
# A declared network may exceed its saved weights by this much; an inference-only file lacks the critic.
SPARE_PARAMETERS = 50_000_000
TORCH_CALLS = 20_000
TORCH_VALUES = 2**28  # In all the results of a saved module's calls, for one row.


def require(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise CheckpointError(
            f"{what} is over the limit of {limit:,}. The file is probably damaged; save the checkpoint again."
        )
