"""What the driver needs to encode a `TensorMap` for TMA, but for the buffer's address."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint32, c_uint64

from torch_mlc.indexing import as_expr
from torch_mlc.plan import TensorMap
from torch_mlc.runtime.cuda.driver import driver_version

_MAX_RANK = 5

# The driver's enumerations. Unsigned integers stand for every type that a copy does not convert.
_UNSIGNED_TYPES, _TFLOAT32 = {1: 0, 2: 1, 4: 2, 8: 4}, 11
_SWIZZLES = {32: 1, 64: 2, 128: 3}

# Up to CUDA 13.1 the driver may set this bit for a small tensor too, and Blackwell then faults.
_LARGE_BIT, _LARGE_BYTES, _LAST_FAULTY_DRIVER = 85, 128 * 1024, 13010


class TensorMapDescription(ctypes.Structure):
    """`%TensorMap` of the dispatch loop."""

    _fields_ = (
        ("argument", c_int64),
        ("offset", c_int64),
        ("second_word_mask", c_int64),
        ("type", c_int32),
        ("rank", c_int32),
        ("swizzle", c_int32),
        ("sizes", c_uint64 * _MAX_RANK),
        ("strides", c_uint64 * _MAX_RANK),
        ("box", c_uint32 * _MAX_RANK),
        ("steps", c_uint32 * _MAX_RANK),
    )


def describe(tensor: TensorMap, symbolic_sizes: Sequence[int]) -> TensorMapDescription:
    item = tensor.item_bytes
    sizes, strides = (
        [as_expr(size).evaluate(symbolic_sizes) for size in axes]
        for axes in (tensor.sizes, tensor.strides)
    )
    last = sum((n - 1) * step for n, step in zip(sizes, strides, strict=True))
    has_wrong_bit = (last + 1) * item < _LARGE_BYTES and driver_version() <= _LAST_FAULTY_DRIVER
    return TensorMapDescription(
        tensor.argument,
        tensor.offset * item,
        ~(has_wrong_bit << _LARGE_BIT - 64),
        _TFLOAT32 if tensor.rounds_to_tf32 else _UNSIGNED_TYPES[item],
        len(sizes),
        _SWIZZLES[tensor.box[0] * item],
        tuple(sizes),
        tuple(stride * item for stride in strides[1:]),
        tuple(tensor.box),
        (1,) * _MAX_RANK,
    )
