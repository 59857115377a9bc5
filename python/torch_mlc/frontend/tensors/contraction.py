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
    scales: Sequence[Tensor] = (),
) -> Tensor:
    """The result has this `shape`. Half precision gives f32, and narrow integers i32. If it
    `keeps_bytes`, factors of int8 are not widened first, so that tensor cores can take them.
    Each factor may have `scales`, which lack its last axis."""
    dtype = compute_dtype(summable(left).dtype)
    if not keeps_bytes:
        left, right = summable(left), summable(right)
    if 0 in loops:
        return Tensor(shape, dtype, 0)
    factors, given = (left.builtin, right.builtin), [each.builtin for each in scales]
    total = contraction(*factors, as_shape(loops), indices, size_operands(), is_approximate, given)
    return Tensor(shape, dtype, total)


def summable(x: Tensor) -> Tensor:
    return x.to(torch.int32) if not x.is_float and x.dtype.itemsize < 4 else x
