"""Playing a policy in its env: scores, rollouts and pictures."""
