"""Times torch-mlc against eager and Inductor. Run `python -m tools.benchmark --help`."""
