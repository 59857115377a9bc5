"""How MLIR's scalars are held in NumPy: integers as signed, and `i1` as bool."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
NARROW_FLOATS: dict[str, np.dtype[Any]] = {
    "bf16": BFLOAT16,
    "f8E4M3FN": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
"""Those that NumPy lacks."""


def bit_width(dtype: np.dtype[Any]) -> int:
    return 1 if dtype == np.bool_ else 8 * dtype.itemsize


def unsigned(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def signed(values: Array) -> Array:
    return -values.astype(np.int8) if values.dtype == np.bool_ else values


def wrapped(values: Array, dtype: np.dtype[Any]) -> Array:
    """Keeps the low bits."""
    return (values & 1).astype(bool) if dtype == np.bool_ else values.astype(dtype, copy=False)


def poison(dtype: np.dtype[Any]) -> Array:
    """Stands for an undefined result. It is nothing that a kernel could get away with using."""
    if dtype == np.bool_:
        return np.array([True])
    return np.frombuffer(b"\x5a" * dtype.itemsize, dtype)


def widened(values: Array) -> Array:
    """A narrower float as f32, where a sum, product, quotient or root still rounds correctly."""
    return values.astype(np.float32) if values.itemsize <= 2 else values


def rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """Rounds once, to nearest even."""
    if dtype == BFLOAT16 and values.dtype != np.float32:
        # ml_dtypes goes through f32, and would round twice.
        near = values.astype(np.float32)
        values = to_odd(near, values.astype(np.longdouble) - near)
    return values.astype(dtype, copy=False)


def to_odd(near: Array, remainder: Array) -> Array:
    """`near + remainder`, with the last bit set if it is inexact. Rounding that to a narrower
    type gives the same as rounding the exact value."""
    stays = (unsigned(near) & 1 == 1) | (remainder == 0) | ~np.isfinite(remainder)
    toward = np.where(remainder > 0, np.inf, -np.inf).astype(near.dtype)
    return np.where(stays, near, np.nextafter(near, toward))


def cut_to_tf32(values: Array) -> Array:
    """TF32 keeps 10 bits of the fraction."""
    return np.asarray(unsigned(values) >> 13 << 13).view(np.float32)


def rounded_to_tf32(values: Array, *, ties_to_even: bool = False) -> Array:
    """`cvt.rna` rounds ties away from zero, and TMA to even."""
    bits = unsigned(values)
    half = (1 << 12) - ((~bits >> 13) & 1 if ties_to_even else 0)
    return np.where(np.isnan(values), np.float32("nan"), cut_to_tf32(bits + half))
