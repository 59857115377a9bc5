"""Rewrites the joint graph of a forward and a backward pass, and cuts it in two."""
