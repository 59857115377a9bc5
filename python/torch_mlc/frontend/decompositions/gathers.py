"""Indexing by tensors. `mlc.gather` checks every index against its bounds."""

from collections.abc import Mapping, Sequence

import torch
from torch_mlir import ir

from torch_mlc.frontend.decompositions.registry import Declined, axis_of, decomposes
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import (
    Tensor,
    broadcast_shape,
    builtin_type,
    iota,
    maximum,
    minimum,
    scalar_op,
    where,
)
from torch_mlc.indexing import as_expr
from torch_mlc.ir import builder

Picks = Sequence[Tensor | int]
"""For each axis of an indexed tensor: its indices, or the axis of the selection to follow."""


def index_operands(shape: Sequence[int], picks: Picks) -> tuple[list[ir.Value], ir.Attribute]:
    """The `indices` and `map` of a gather or scatter whose selection has this shape."""
    indices: list[ir.Value] = []
    dims = []
    for pick in picks:
        dims.append(len(shape) + len(indices) if isinstance(pick, Tensor) else pick)
        if isinstance(pick, Tensor):
            indices.append(pick.to(torch.int64).expand(shape).builtin)
    results = [ir.AffineDimExpr.get(dim) for dim in dims]
    return indices, ir.AffineMapAttr.get(ir.AffineMap.get(len(shape) + len(indices), 0, results))


def within(picks: Picks, selection: Sequence[int], indexed: Sequence[int]) -> Picks:
    """An axis that cannot be proved to fit is followed by indices, which are checked."""
    return [
        iota(selection, pick)
        if isinstance(pick, int) and not as_expr(size - selection[pick]).is_nonnegative()
        else pick
        for pick, size in zip(picks, indexed, strict=True)
    ]


def gather(source: Tensor, shape: Sequence[int], picks: Picks) -> Tensor:
    if source.literal is not None:
        source = _hidden_constant(source)
    indices, affine_map = index_operands(shape, picks)
    type_ = builtin_type(shape, source.dtype)
    op = builder.segmented("mlc.gather", [[source.builtin], indices], [type_], {"map": affine_map})
    return Tensor(shape, source.dtype, op.result)


def _hidden_constant(x: Tensor) -> Tensor:
    """MLIR would fold a look-up in a constant away, and the check of its index with it."""
    return scalar_op("arith.maximumf" if x.is_float else "arith.ori", x, x)


def advanced_index(x: Tensor, indices: Mapping[int, Tensor]) -> tuple[Sequence[int], Picks]:
    """NumPy's advanced indexing: the indices' shape stands in for their axes if those are
    neighbours, and otherwise comes first."""
    block = broadcast_shape(list(indices.values()))
    others = [axis for axis in range(x.rank) if axis not in indices]
    first = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    sizes = [x.shape[axis] for axis in others]
    shape = (*sizes[:first], *block, *sizes[first:])
    picks: dict[int, Tensor | int] = {
        axis: place if place < first else place + len(block) for place, axis in enumerate(others)
    }
    for axis, index in indices.items():
        picks[axis] = index.reshape((*index.shape, *[1] * (len(others) - first)))
    return shape, [picks[axis] for axis in range(x.rank)]


def index_axes(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    return gather(x, *advanced_index(x, indices))


def is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def wrapped(index: Tensor, size: int) -> Tensor:
    index = index.to(torch.int64)
    return where(index < 0, index + size, index)


@decomposes("embedding")
def embedding(out: Layout, weight: Tensor, indices: Tensor, *for_gradients: object) -> Tensor:
    return index_axes(weight, {0: indices})


@decomposes("index_select.default")
def index_select(out: Layout, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    source = x.reshape(x.shape or [1])
    return index_axes(source, {axis_of(dim, x.rank): indices}).reshape(out.shape)


@decomposes("index.Tensor _unsafe_index.Tensor")
def index(out: Layout, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: item for axis, item in enumerate(indices) if item is not None}
    if any(map(is_mask, given.values())):
        raise Declined("it indexes by a mask")
    return index_axes(x, {axis: wrapped(item, x.shape[axis]) for axis, item in given.items()})


@decomposes("take")
def take(out: Layout, x: Tensor, indices: Tensor) -> Tensor:
    return index(out, x.reshape([x.numel]), [indices])


@decomposes("gather.default")
def gather_axis(out: Layout, x: Tensor, dim: int, indices: Tensor, sparse_grad: bool) -> Tensor:
    x, indices = x.reshape(x.shape or [1]), indices.reshape(indices.shape or [1])
    axis = axis_of(dim, x.rank)
    used = [x.shape[a] if a == axis else size for a, size in enumerate(indices.shape)]
    picks = [indices if a == axis else a for a in range(x.rank)]
    return gather(x.view(used, lambda i: i), indices.shape, picks).reshape(out.shape)


def _border_positions(out: Layout, x: Tensor, pad: Sequence[int]) -> dict[int, Tensor]:
    """For each padded axis, the index into `x` that an element would have, were `x` endless."""
    axes = range(x.rank - len(pad) // 2, x.rank)
    # Each spans its own axis alone, which shows the cost model that neighbours stay neighbours.
    shapes = {a: (out.shape[a], *[1] * (x.rank - 1 - a)) for a in axes}
    return {a: iota(shapes[a], 0) - pad[2 * (x.rank - 1 - a)] for a in axes}


@decomposes("reflection_pad1d reflection_pad2d reflection_pad3d")
def reflection_pad(out: Layout, x: Tensor, pad: Sequence[int]) -> Tensor:
    positions = _border_positions(out, x, pad)
    last = [size - 1 for size in x.shape]
    return index_axes(x, {a: last[a] - abs(last[a] - abs(i)) for a, i in positions.items()})


@decomposes("replication_pad1d replication_pad2d replication_pad3d")
def replication_pad(out: Layout, x: Tensor, pad: Sequence[int]) -> Tensor:
    positions = _border_positions(out, x, pad)
    return index_axes(x, {a: minimum(maximum(i, 0), x.shape[a] - 1) for a, i in positions.items()})
