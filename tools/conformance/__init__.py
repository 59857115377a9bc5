"""Runs PyTorch's database of op tests, OpInfo, through the backend and against eager."""
