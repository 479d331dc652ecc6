"""Finding and reading RLlib's files. Nothing here needs torch, RLlib or a cluster."""
