"""Runs plans: allocates with torch, launches kernels and makes library calls."""
