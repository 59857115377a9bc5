"""What CPU kernels use of PyTorch's own library: its thread pool, and its vector math."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

VECTOR_MATH = "Sleef_"


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))


def address_of(name: str) -> int | None:
    function = getattr(_library(), name, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


def parallel_for() -> Any:
    """`(first, stop, grain, function, words)`, from PyTorch's stable C interface. It calls
    `function(first, stop, words)` for parts of the range, on the threads that eager's ops use."""
    return _library().torch_parallel_for
