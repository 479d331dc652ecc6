"""Evaluate a CartPole policy on two workers: python examples/evaluate_with_a_metric.py CHECKPOINT"""

import sys

from rl_preproc import evaluate

if len(sys.argv) != 2:
    sys.exit(__doc__)


def widest_angle(episode):
    return max(abs(obs[2]) for obs in episode.observations)


print(evaluate(sys.argv[1], "CartPole-v1", episodes=50, workers=2, metrics=[widest_angle]))
