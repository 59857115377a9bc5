"""`embedding_bag`: a gather, and a reduction of each bag."""

import math
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.decompositions.gathers import index_axes
from torch_mlc.frontend.decompositions.reductions import greatest, total
from torch_mlc.frontend.decompositions.registry import Declined, decomposes
from torch_mlc.frontend.decompositions.segments import checked, reduce_segments
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import Tensor, iota, maximum, where

aten = torch.ops.aten
BAGS = aten._embedding_bag.default, aten._embedding_bag_forward_only.default
_MEAN, _MAX = 1, 2


def bag_settings(node: fx.Node) -> dict[str, int | None]:
    """For indices of two dimensions, PyTorch makes the offsets with `arange`."""
    offsets: Any = node.args[2]
    is_even = offsets.target is aten.arange.start_step and offsets.args[0] == 0
    return {"size": offsets.args[2] if is_even and type(offsets.args[2]) is int else None}


@decomposes("_embedding_bag.default _embedding_bag_forward_only.default")
def embedding_bag(
    out: Layout,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradients: bool,
    mode: int,
    is_sparse: bool,
    factors: Tensor | None,
    has_last_offset: bool,
    padding: int,
    *,
    size: int | None,
) -> tuple[object, ...]:
    def for_gradients() -> Tensor:
        raise Declined("its gradient needs what the library's kernel records")

    rows, is_counted = index_axes(weight, {0: indices}).widened(), ~indices.eq(padding)
    if factors is not None:
        rows = rows * factors.widened().reshape([*indices.shape, 1])
    if padding >= 0:
        rows = where(
            is_counted.reshape([*indices.shape, 1]), rows, -math.inf if mode == _MAX else 0
        )
    bags, counted = out.shape[0], is_counted.to(rows.dtype).reshape([*indices.shape, 1])
    if size is not None and not has_last_offset and indices.numel == bags * size:
        reduce = greatest if mode == _MAX else total
        result = reduce(rows.reshape([bags, size, out.shape[1]]), [1]).reshape(out.shape)
        count = Tensor((), rows.dtype, size)
        if padding >= 0:
            count = total(counted.reshape([bags, size]), [1])
    else:
        starts, lengths = _bounds(offsets.to(torch.int64), bags, indices.numel, has_last_offset)
        ranges = [(starts, starts + lengths)]
        result = reduce_segments(rows, ranges, "arith.maximumf" if mode == _MAX else "arith.addf")
        count = lengths.to(rows.dtype).reshape([bags, 1])
        if padding >= 0:
            count = reduce_segments(counted, ranges)
    if mode == _MEAN:
        result = result / maximum(count, 1)
    return where(count > 0, result, 0) if mode == _MAX else result + 0.0, *[for_gradients] * 3


def _bounds(offsets: Tensor, bags: int, count: int, has_last: bool) -> tuple[Tensor, Tensor]:
    """Each bag's start and length, which are checked."""
    starts, stops = offsets.narrow(0, 0, bags), offsets.along(0, bags, lambda i: i + 1, padded=True)
    if not has_last:
        stops = where(iota([bags], 0) < bags - 1, stops, count)
    starts, stops = checked(starts, count + 1), checked(stops, count + 1)
    return starts, checked(stops - starts, count + 1)
