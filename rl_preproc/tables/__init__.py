"""A policy applied to Arrow tables: columns, episodes and agents. No Ray, and no files."""
