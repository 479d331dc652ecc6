"""An LSTM policy's values for logged episodes: python examples/lstm_on_logged_episodes.py CHECKPOINT LOGS.parquet

The rows may come in any order, and an episode may lie across files.
"""

import sys

from rl_preproc import PolicyPreprocessor

if len(sys.argv) != 3:
    sys.exit(__doc__)

pre = PolicyPreprocessor(
    sys.argv[1],
    outputs=["action", "value"],
    episode_column="episode_id",
    step_column="t",
    action_column="action",  # These two are read only if the policy was fed them in training.
    reward_column="reward",
)
frame = pre.read(sys.argv[2]).to_pandas()
print(frame.sort_values(["episode_id", "t"])[["episode_id", "t", "policy_action", "policy_value"]].head())
print(f"The policy takes the logged action in {(frame.policy_action == frame.action).mean():.0%} of the rows.")
