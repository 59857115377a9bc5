"""Reductions over stretches of rows whose ends are data."""

from collections.abc import Sequence

import torch
from torch_mlir import ir

from torch_mlc.frontend.decompositions.gathers import gather
from torch_mlc.frontend.tensors.tensor import Tensor, builtin_type, iota, where
from torch_mlc.ir import builder


def reduce_segments(
    terms: Tensor, ranges: Sequence[tuple[Tensor, Tensor]], combiner: str = "arith.addf"
) -> Tensor:
    """A row for each element of the ranges' starts and stops. An empty sum is -0."""
    count = ranges[0][0].shape[0]
    column = iota([count, len(ranges)], 1)

    def side_by_side(bounds: Sequence[Tensor]) -> ir.Value:
        found, *others = (bound.to(torch.int64).reshape([count, 1]) for bound in bounds)
        for number, bound in enumerate(others, 1):
            found = where(column.eq(number), bound, found)
        return found.builtin

    operands = [terms.builtin, *map(side_by_side, zip(*ranges, strict=True))]
    shape, name = (count, *terms.shape[1:]), ir.StringAttr.get(combiner)
    type_ = builtin_type(shape, terms.dtype)
    return Tensor(
        shape, terms.dtype, builder.value("mlc.reduce_segments", operands, type_, combiner=name)
    )


def checked(indices: Tensor, size: int) -> Tensor:
    """The same numbers. The launch fails unless they are from zero to below `size`."""
    return gather(iota([size], 0, torch.int64), indices.shape, [indices])
