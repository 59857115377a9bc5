"""Reads and writes `.npy` files."""

import io
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from torch_mlc.errors import CompileError

# The format has no name for bfloat16: NumPy saves ml_dtypes' arrays as two opaque bytes.
_SAVED_BFLOAT16 = np.dtype("V2")
_MAGIC = b"\x93NUMPY"


def read_array(path: str) -> NDArray[Any]:
    """A writable array in C order and native byte order."""
    try:
        with open(path, "rb") as file:
            if (magic := file.read(len(_MAGIC))) != _MAGIC:
                hint = ": unpack the .npz archive first" if magic.startswith(b"PK") else ""
                raise CompileError(f"not a .npy file{hint}", path)
            contents = io.BytesIO(magic + file.read())
    except OSError as error:
        raise CompileError(f"cannot read '{path}': {error.strerror}") from None
    try:
        array = np.lib.format.read_array(contents, allow_pickle=False)
    except Exception as error:  # A damaged header raises whatever Python's tokenizer does.
        raise CompileError(f"invalid .npy file: {error}", path) from None
    if array.dtype == _SAVED_BFLOAT16:
        array = array.view(ml_dtypes.bfloat16)
    elif array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise CompileError(f"an array of '{array.dtype}' is not supported", path)
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def array_bytes(array: NDArray[Any]) -> bytes:
    """NumPy cannot read back every kind of fp8, so those are written as their codes."""
    contents = io.BytesIO()
    array = array.view(np.uint8) if array.dtype.name.startswith("float8") else array
    np.save(contents, array, allow_pickle=False)
    return contents.getvalue()
