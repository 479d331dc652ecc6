"""What the package asks of Ray Core: room to run, and one copy of the policy on each node."""
