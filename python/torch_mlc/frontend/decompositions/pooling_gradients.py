"""The gradients of pooling. Each element collects from the few windows that cover it, which needs
no atomics and lets the work around it share the kernel."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add, and_
from typing import Any

import torch

from torch_mlc.frontend.decompositions.pooling import (
    MAX_UNROLLED,
    Axis,
    adaptive,
    counted_cells,
    sliding,
)
from torch_mlc.frontend.decompositions.registry import Declined, decomposes
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import Tensor, iota, where


def _covering(
    tensors: Sequence[Tensor], shape: Sequence[int], axes: Sequence[Axis]
) -> Iterator[tuple[list[Tensor], tuple[int, ...]]]:
    """Sees the tensors, which have an element for each window, from each element of the input: at
    the last window that starts at or before it, then at earlier ones, and zero beyond their ends.
    Also gives how many windows earlier that is, along each axis."""
    if math.prod(axis.overlap for axis in axes) > MAX_UNROLLED:
        raise Declined("too many of its windows overlap")
    batch = len(shape) - len(axes)

    def seen(x: Tensor, back: Sequence[int]) -> Tensor:
        steps = list(enumerate(zip(axes, back, strict=True), batch))
        return x.view(
            shape,
            lambda i: [*i[:batch], *(axis.latest(i[a]) - b for a, (axis, b) in steps)],
            padded=True,
        )

    for back in itertools.product(*(range(axis.overlap) for axis in axes)):
        yield [seen(x, back) for x in tensors], back


def _to_maxima(grad: Tensor, x: Tensor, indices: Tensor, axes: Sequence[Axis]) -> Tensor:
    pooled = x.shape[-len(axes) :]
    position = iota([math.prod(pooled)], 0).reshape(pooled)
    windows = _covering([grad.widened(), indices.to(position.dtype)], x.shape, axes)
    return reduce(add, (where(largest.eq(position), part, 0) for (part, largest), _ in windows))


def _to_all(shares: Tensor, x: Tensor, axes: Sequence[Axis]) -> Tensor:
    def is_inside(number: int, back: int) -> Tensor:
        axis = axes[number]
        if back < axis.least_overlap:
            return Tensor((), torch.bool, True)
        position = axis.numbers([axis.size, *[1] * (len(axes) - 1 - number)], 0)
        return position < axis.stop(axis.latest(position) - back)

    return reduce(
        add,
        (
            where(reduce(and_, itertools.starmap(is_inside, enumerate(back))), share, 0)
            for (share,), back in _covering([shares], x.shape, axes)
        ),
    )


def _register(rank: int) -> None:
    @decomposes(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(out: Layout, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _to_maxima(grad, x, settings[-1], sliding(grad, x, rank, *settings[:4]))

    @decomposes(f"avg_pool{rank}d_backward")
    def average_pool_backward(out: Layout, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        size, stride, padding, _, counts_padding, divisor = settings
        margins = (list(padding) * rank)[:rank] if counts_padding else [0] * rank
        axes, grad = sliding(grad, x, rank, size, stride, padding, [1]), grad.widened()
        return _to_all(grad / (divisor or counted_cells(axes, margins, grad.dtype)), x, axes)

    @decomposes(f"adaptive_max_pool{rank}d_backward")
    def adaptive_max_pool_backward(out: Layout, grad: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        return _to_maxima(grad, x, indices, adaptive(x, grad.shape[-rank:]))

    @decomposes(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_average_pool_backward(out: Layout, grad: Tensor, x: Tensor) -> Tensor:
        axes, grad = adaptive(x, grad.shape[-rank:]), grad.widened()
        return _to_all(grad / counted_cells(axes, [0] * rank, grad.dtype), x, axes)


_register(2)
_register(3)
