"""The command-line tools, `mlc-opt` and `mlc-run`."""
