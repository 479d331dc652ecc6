"""The comparison that the other tests rest on forgives a tie, and nothing else."""

import pyarrow as pa
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from rllib_oracle import assert_matches

MASKED = -3.4e38


def compare(space, logits, expected, found):
    row = {"action": expected, "policy_action": found, "action_dist_inputs": logits, "policy_dist_inputs": logits}
    assert_matches(pa.Table.from_pylist([row]), space)


@pytest.mark.parametrize(
    ("space", "logits", "expected", "found"),
    [
        (Box(-1, 1, (2,)), [0.1, 0.2, 0.0, 0.0], [0.1, 0.2], [99, -99]),
        (Box(-1, 1, (2,)), [0.1, 0.1, 0.0, 0.0], [0.1, 0.1], [0.1]),
        (Discrete(4), [MASKED, MASKED, 1.0, 2.0], 3, 2),
        (Discrete(3), [2.0, 2.0, 0.0], 0, 2),
        (MultiDiscrete([2, 2]), [1.0, 1.0, 0.0, 1.0], [0, 1], [0, 0]),
        (Tuple([Discrete(2), Box(-1, 1, (1,))]), [1.0, 1.0, 0.5, 0.0], [0, 0.5], [1, 0.6]),
    ],
)
def test_a_wrong_action_fails_whatever_else_ties(space, logits, expected, found):
    with pytest.raises(AssertionError):
        compare(space, logits, expected, found)


def test_a_tie_of_a_parts_top_two_logits_may_go_either_way():
    compare(MultiDiscrete([2, 3]), [0.0, 1.0, 2.0, 0.0, 2.00001], [1, 2], [1, 0])
