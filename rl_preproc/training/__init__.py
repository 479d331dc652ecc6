"""Training on a policy's outputs with Ray Train."""
