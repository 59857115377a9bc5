"""Writing at indices that are tensors. These rules give a `Scatter`, and leave it to the importer
to choose the memory that it changes: a copy of the first operand, or that operand itself."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from torch_mlc.frontend.decompositions.gathers import (
    Picks,
    advanced_index,
    is_mask,
    wrapped,
)
from torch_mlc.frontend.decompositions.ordered_sums import sums_at
from torch_mlc.frontend.decompositions.predicates import choose
from torch_mlc.frontend.decompositions.registry import Declined, axis_of, decomposes
from torch_mlc.frontend.decompositions.scatter_op import Scatter
from torch_mlc.frontend.decompositions.segments import checked
from torch_mlc.frontend.fx.dtypes import Number
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.fx.sizes import example_of
from torch_mlc.frontend.tensors.tensor import Operand, Tensor, broadcast_shape

# Sums in a fixed order rewrite the whole destination, which may be so much larger than the updates.
_MAX_UNTOUCHED = 4


def _in_any_order(updates: Tensor, picks: Picks, adds: bool) -> Scatter:
    if torch.are_deterministic_algorithms_enabled() and (updates.is_float or not adds):
        raise Declined("deterministic algorithms are enabled, and updates land in any order")
    return Scatter(updates, picks, adds)


def _added_in_order(x: Tensor, indices: Mapping[int, Tensor], values: Tensor) -> Tensor:
    shape, picks = advanced_index(x, indices)
    most = _MAX_UNTOUCHED * example_of(math.prod(shape))
    if not most or (x.literal is None and example_of(x.numel) > most):
        raise Declined("it adds a few floats to a large tensor, in a fixed order")
    others = [axis for axis in range(x.rank) if axis not in indices]
    kept = [pick for pick in picks if isinstance(pick, int)]
    order, block = [*indices, *others], broadcast_shape([*indices.values()])
    count, rest = math.prod(block), [x.shape[axis] for axis in others]
    updates = _spread(values, x, shape).widened()
    updates = updates.permute([*(a for a in range(len(shape)) if a not in kept), *kept])
    rows = Tensor(block, torch.int64, 0)
    for axis, index in indices.items():
        rows = rows * x.shape[axis] + checked(index, x.shape[axis])
    size = math.prod(x.shape[axis] for axis in indices)
    sums = sums_at(updates.reshape([count, *rest]), rows.reshape([count]), size, start=-0.0)
    sums = sums.reshape([x.shape[axis] for axis in order])
    return x.widened() + sums.permute([order.index(axis) for axis in range(x.rank)])


def _spread(values: Operand, x: Tensor, shape: Sequence[int]) -> Tensor:
    tensor = x.like(values).to(x.dtype)
    return tensor.reshape(tensor.shape[max(tensor.rank - len(shape), 0) :]).expand(shape)


@decomposes("index_put.default _unsafe_index_put.default")
def index_put(
    out: Layout, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor | Scatter:
    given = {axis: item for axis, item in enumerate(indices) if item is not None}
    if any(map(is_mask, given.values())):
        if len(indices) > 1 or values.numel != 1 or accumulate:
            raise Declined("it indexes by a mask")
        mask = given[0].reshape((*given[0].shape, *[1] * (x.rank - given[0].rank)))
        return choose(out, mask, values.reshape([]), x)
    given = {axis: wrapped(item, x.shape[axis]) for axis, item in given.items()}
    if accumulate and x.is_float:
        return _added_in_order(x, given, values)
    shape, picks = advanced_index(x, given)
    return _in_any_order(_spread(values, x, shape), picks, accumulate)


@decomposes("flex_lib.zeros_and_scatter")
def zeros_and_scatter(
    out: Layout, shape: object, indices: Sequence[Tensor], values: Tensor
) -> Tensor | Scatter:
    """The gradient of a tensor that a `score_mod` of `flex_attention` indexes."""
    return index_put(out, Tensor(out.shape, out.dtype, 0), indices, values, accumulate=True)


def _slices(x: Tensor, dim: int, indices: Tensor, values: Operand, adds: bool = False) -> Scatter:
    axis = axis_of(dim, x.rank)
    if not x.shape:
        raise Declined("its destination is a scalar")
    shape, picks = advanced_index(x, {axis: indices.reshape([indices.numel])})
    return _in_any_order(_spread(values, x, shape), picks, adds)


@decomposes("index_copy.default")
def index_copy(out: Layout, x: Tensor, dim: int, indices: Tensor, source: Tensor) -> Scatter:
    return _slices(x, dim, indices, source)


@decomposes("index_add.default")
def index_add(
    out: Layout, x: Tensor, dim: int, indices: Tensor, source: Tensor, alpha: Number
) -> Tensor | Scatter:
    values = (source.widened() * alpha).rounded(x.dtype)
    if torch.are_deterministic_algorithms_enabled() and x.is_float and x.shape:
        return _added_in_order(x, {axis_of(dim, x.rank): indices.reshape([indices.numel])}, values)
    return _slices(x, dim, indices, values, adds=True)


@decomposes("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(out: Layout, x: Tensor, dim: int, indices: Tensor, value: Operand) -> Scatter:
    return _slices(x, dim, wrapped(indices, (x.shape or [1])[dim]), value)


def _elements(
    adds: bool, out: Layout, x: Tensor, dim: int, indices: Tensor, source: Operand
) -> Scatter:
    indices, updates = indices.reshape(indices.shape or [1]), x.like(source)
    updates = updates.view(indices.shape, lambda i: i[: updates.rank])
    axis = axis_of(dim, x.rank)
    return _in_any_order(updates, [indices if a == axis else a for a in range(x.rank)], adds)


decomposes("scatter.src scatter.value")(partial(_elements, False))
decomposes("scatter_add.default")(partial(_elements, True))
