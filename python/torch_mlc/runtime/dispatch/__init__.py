"""Launches many kernels in one native call, from a list of commands."""
