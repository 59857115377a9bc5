"""From a PyTorch program to the `torch` level, and from a plan back to something callable."""
