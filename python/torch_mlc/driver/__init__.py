"""Compiles on behalf of a user's process: in worker processes, in parallel, through a cache."""
