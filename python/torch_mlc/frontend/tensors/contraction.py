"""Sums of products, as one `linalg.generic` in the form that can become a matmul."""

from collections.abc import Callable, Sequence

import torch

from torch_mlc.frontend.fx.dtypes import compute_dtype
from torch_mlc.frontend.fx.sizes import as_shape
from torch_mlc.frontend.tensors.tensor import Tensor, size_operands
from torch_mlc.indexing import Index
from torch_mlc.ir.graph_builder import Indices, contraction


def contract(
    left: Tensor,
    right: Tensor,
    shape: Sequence[int],
    loops: Sequence[int],
    indices: Callable[[Index], Indices],
    is_approximate: bool = False,
    keeps_bytes: bool = False,
) -> Tensor:
    """The result has this `shape`. Half precision gives f32, and narrow integers i32. If it
    `keeps_bytes`, factors of int8 are not widened first, so that tensor cores can take them."""
    dtype = compute_dtype(summable(left).dtype)
    if not keeps_bytes:
        left, right = summable(left), summable(right)
    if 0 in loops:
        return Tensor(shape, dtype, 0)
    sizes = size_operands()
    return Tensor(
        shape,
        dtype,
        contraction(left.builtin, right.builtin, as_shape(loops), indices, sizes, is_approximate),
    )


def summable(x: Tensor) -> Tensor:
    return x.to(torch.int32) if not x.is_float and x.dtype.itemsize < 4 else x
