"""Passes from tile programs to the code of one GPU thread or one CPU core."""
