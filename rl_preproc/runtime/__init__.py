"""A graph compiled for one set of outputs, and the runners that compute it."""
