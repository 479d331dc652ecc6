"""Rank a Tune run's checkpoints and load the best: python examples/best_checkpoint.py RUN"""

import sys

from rl_preproc import Policy, best_checkpoint, rank_checkpoints

if len(sys.argv) != 2:
    sys.exit(__doc__)

for one in rank_checkpoints(sys.argv[1]):
    print(f"{one.score:8.1f} at iteration {one.iteration} of {one.trial}")

best = best_checkpoint(sys.argv[1])
print("Best:", Policy.from_checkpoint(best), "from", best.path)
