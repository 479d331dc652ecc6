"""Finding, reading and cutting users' files."""
