"""Writes unusual and damaged array files into the current directory."""

from pathlib import Path

import numpy as np

array = np.array([0, -np.inf], ">f4")
np.save("big-endian.npy", array)
np.savez("archive.npz", array)
np.save("objects.npy", np.array([None]))
Path("cut.npy").write_bytes(Path("big-endian.npy").read_bytes()[:-1])
