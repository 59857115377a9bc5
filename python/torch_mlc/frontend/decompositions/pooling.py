"""Pooling. Each cell of the window is a padded view of the input, of the result's shape.

A small window is unrolled, which leaves a pointwise op. A large one is a reduction, and is taken an
axis at a time where windows overlap.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from torch_mlc.frontend.decompositions.reductions import greatest, least, total
from torch_mlc.frontend.decompositions.registry import Declined, decomposes, operand
from torch_mlc.frontend.fx.dtypes import Number
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.fx.sizes import is_fixed
from torch_mlc.frontend.tensors.tensor import Operand, Tensor, iota, maximum, minimum, where
from torch_mlc.indexing import Index, as_expr, ceil_div

MAX_UNROLLED = 27
_MIN_OVERLAP = 2

_Maxima = tuple[Tensor, Callable[[], Tensor]]


@dataclass(frozen=True)
class Axis:
    """Along an axis of `size`, window `i` of `windows` has up to `cells`, `dilation` apart, from
    `start(i)` to before `stop(i)`. The last window that starts at or before a place is
    `latest(place)`. These take an int, an index expression or a tensor."""

    size: int
    windows: int
    cells: int
    start: Callable[[Any], Any]
    stop: Callable[[Any], Any]
    latest: Callable[[Any], Any]
    overlap: int = 1
    least_overlap: int = 1
    """The most and the fewest windows that span one place, were there no ends."""
    dilation: int = 1
    is_ragged: bool = False
    """Whether some windows have fewer cells."""

    def numbers(self, shape: Sequence[int], axis: int) -> Tensor:
        """0, 1, 2, ... along `axis`, in a dtype that `start` and `stop` cannot overflow."""
        reach = as_expr((self.size + self.cells * self.dilation) * (self.windows + 1))
        return iota(shape, axis, torch.int64 if reach.high >= 2**31 else torch.int32)


def sliding(out: Layout | Tensor, x: Tensor, rank: int, *settings: Sequence[int]) -> list[Axis]:
    """`settings` are the kernel size, stride, padding and dilation, for the last `rank` axes."""

    def axis(size: int, windows: int, cells: int, stride: int, pad: int, dilation: int) -> Axis:
        span = (cells - 1) * dilation + 1
        start, stop = (lambda i: i * stride - pad), (lambda i: i * stride + span - pad)
        overlaps = ceil_div(span, stride), span // stride
        return Axis(
            size, windows, cells, start, stop, lambda i: (i + pad) // stride, *overlaps, dilation
        )

    per_axis = (list(given or settings[0]) * rank for given in settings)
    return list(map(axis, x.shape[-rank:], out.shape[-rank:], *per_axis))


def adaptive(x: Tensor, sizes: Sequence[int]) -> list[Axis]:
    def axis(size: int, windows: int) -> Axis:
        size = operator.index(size)  # The windows differ in their cells.
        start, stop = (
            (lambda i: i * size // windows),
            (lambda i: ((i + 1) * size + windows - 1) // windows),
        )

        def latest(place: Any) -> Any:
            return ((place + 1) * windows - 1) // size

        cells = {stop(i) - start(i) for i in range(windows)}
        # The pattern repeats after so many places.
        period = range(size // math.gcd(size, windows))
        overlaps = {latest(place) + 1 - place * windows // size for place in period}
        bounds = max(overlaps), min(overlaps)
        return Axis(
            size, windows, max(cells), start, stop, latest, *bounds, is_ragged=len(cells) > 1
        )

    return list(map(axis, x.shape[-len(sizes) :], sizes))


class _Cells:
    """For every window, the cells from `first` on, as trailing axes of `counts` elements."""

    def __init__(
        self, x: Tensor, axes: Sequence[Axis], first: Sequence[int], counts: Sequence[int]
    ) -> None:
        self._axes, self._first = axes, first
        self._shape = (*(axis.windows for axis in axes), *counts)
        batch = x.rank - len(axes)

        def index(i: Index) -> Index:
            places = (self._place(n, i[batch + n], i[x.rank + n]) for n in range(len(axes)))
            return (*i[:batch], *places)

        self.value = x.view((*x.shape[:batch], *self._shape), index, padded=self._may_be_outside())

    def _place(self, n: int, window: Any, cell: Any) -> Any:
        axis = self._axes[n]
        return axis.start(window) + (cell + self._first[n]) * axis.dilation

    def _places(self, n: int) -> tuple[Tensor, Tensor]:
        """Along axis `n`: where each cell lies, and where its window stops."""
        axis, rank = self._axes[n], len(self._axes)
        shape = [size if a % rank == n else 1 for a, size in enumerate(self._shape)]
        window = axis.numbers(shape, n)
        return self._place(n, window, axis.numbers(shape, rank + n)), axis.stop(window)

    def _overruns(self, n: int) -> tuple[bool, bool]:
        """Whether any cell lies before the input, and whether any lies after it or its window."""
        axis, last = self._axes[n], self._shape[len(self._axes) + n] - 1
        if not is_fixed(axis.size, axis.windows):
            room = as_expr(axis.size - 1 - self._place(n, axis.windows - 1, last))
            return self._place(n, 0, 0) < 0, not room.is_nonnegative()
        ends = (
            (self._place(n, i, last), min(axis.stop(i), axis.size)) for i in range(axis.windows)
        )
        return self._place(n, 0, 0) < 0, any(itertools.starmap(operator.ge, ends))

    def _may_be_outside(self) -> bool:
        return any(any(self._overruns(n)) for n in range(len(self._axes)))

    def masked(self, values: Tensor, outside: Operand) -> Tensor:
        """Replaces the values of cells that are not part of both their window and the input."""
        tests = []
        for n, axis in enumerate(self._axes):
            before, after = self._overruns(n)
            if before or after:
                place, stop = self._places(n)
                end = minimum(stop, axis.size) if axis.is_ragged else axis.size
                tests += [place >= 0] * before + [place < end] * after
        return where(reduce(operator.and_, tests), values, outside) if tests else values

    def filled(self, outside: Number) -> Tensor:
        """The cells, of which those beyond the input are zero already."""
        is_done = outside == 0 and not any(axis.is_ragged for axis in self._axes)
        return self.value if is_done else self.masked(self.value, outside)

    def position(self, dtype: torch.dtype) -> Tensor:
        """Each cell's index in the pooled axes, flattened."""
        position = Tensor((), dtype, 0)
        for n, axis in enumerate(self._axes):
            position = position * axis.size + self._places(n)[0].to(dtype)
        return position


class _Windows:
    def __init__(self, x: Tensor, axes: Sequence[Axis]) -> None:
        counts, self._rank = [axis.cells for axis in axes], len(axes)
        if math.prod(counts) > MAX_UNROLLED:
            self._parts = [_Cells(x, axes, [0] * len(axes), counts)]
        else:
            places = itertools.product(*map(range, counts))
            self._parts = [_Cells(x, axes, place, [1] * len(axes)) for place in places]

    def fold(
        self,
        term: Callable[[_Cells], Tensor],
        combine: Callable[[Tensor, Tensor], Tensor],
        reduction: Callable[[Tensor, Sequence[int]], Tensor],
    ) -> Tensor:
        """Combines a term for each cell. The result has axes of size one where the cells were."""
        terms = (term(part).expand(part.value.shape) for part in self._parts)
        return reduce(combine, (reduction(t, range(t.rank - self._rank, t.rank)) for t in terms))


def _pooled(
    x: Tensor,
    axes: Sequence[Axis],
    outside: Number,
    combine: Callable[[Tensor, Tensor], Tensor],
    reduction: Callable[[Tensor, Sequence[int]], Tensor],
) -> Tensor:
    """The result has axes of size one where the cells were."""
    cells = [axis.cells for axis in axes]
    is_large = is_fixed(*cells, *(axis.size for axis in axes)) and math.prod(cells) > MAX_UNROLLED
    overlapping = [a for a in axes if is_large and a.cells * a.windows > _MIN_OVERLAP * a.size]
    if len(overlapping) > 1:
        first = [a if a is overlapping[-1] else _unpooled(a.size) for a in axes]
        x = _pooled(x, first, outside, combine, reduction)
        x = x.reshape(x.shape[: -len(axes)])
        rest = [_unpooled(a.windows) if a is overlapping[-1] else a for a in axes]
        return _pooled(x, rest, outside, combine, reduction)
    return _Windows(x, axes).fold(lambda c: c.filled(outside), combine, reduction)


def _unpooled(size: int) -> Axis:
    return Axis(size, size, 1, lambda i: i, lambda i: i + 1, lambda i: i)


def _max_pool(out: Layout, x: Tensor, axes: Sequence[Axis]) -> _Maxima:
    """As in eager, the index is that of the first maximum, or else of the last NaN."""
    x = operand(x, x.dtype, exact=True)
    lowest = -math.inf if x.is_float else torch.iinfo(x.dtype).min
    beyond = math.prod(axis.size for axis in axes)
    dtype = torch.int32 if as_expr(beyond).high < 2**31 else torch.int64
    largest = _pooled(x, axes, lowest, maximum, greatest)

    def if_largest(cells: _Cells) -> Tensor:
        return cells.masked(where(cells.value.eq(largest), cells.position(dtype), beyond), beyond)

    def if_nan(cells: _Cells) -> Tensor:
        return where(cells.filled(0).isnan(), cells.position(dtype), 0)

    def indices() -> Tensor:
        windows = _Windows(x, axes)
        index = windows.fold(if_largest, minimum, least)
        if x.is_float:
            index = where(largest.isnan(), windows.fold(if_nan, maximum, greatest), index)
        return index.reshape(out.shape).to(torch.int64)

    return largest.reshape(out.shape), indices


def _average_pool(
    out: Layout, x: Tensor, axes: Sequence[Axis], margins: Sequence[int], divisor: int | None
) -> Tensor:
    """Unless a `divisor` is given, the cells count that lie in the input or in its `margins`."""
    if not x.is_float:
        raise Declined("it averages integers")
    sums = _pooled(x.widened(), axes, 0, operator.add, total).reshape(out.shape)
    return sums / (counted_cells(axes, margins, sums.dtype) if divisor is None else divisor)


def counted_cells(axes: Sequence[Axis], margins: Sequence[int], dtype: torch.dtype) -> Tensor:
    count = Tensor((), dtype, 1)
    for n, (axis, margin) in enumerate(zip(axes, margins, strict=True)):
        count = count * _counted_cells(axis, margin, len(axes) - 1 - n).to(dtype)
    return count


def _counted_cells(axis: Axis, margin: int, later_axes: int) -> Tensor:
    low, high = -margin, axis.size + margin
    windows = range(axis.windows if is_fixed(axis.size, axis.windows) else 0)
    counts = {min(axis.stop(i), high) - max(axis.start(i), low) for i in windows}
    if len(counts) == 1:
        return Tensor((), torch.int64, counts.pop())
    window = axis.numbers([axis.windows, *[1] * later_axes], 0)
    return minimum(axis.stop(window), high) - maximum(axis.start(window), low)


def _register(rank: int) -> None:
    @decomposes(f"max_pool{rank}d_with_indices")
    def max_pool(out: Layout, x: Tensor, *settings: Any) -> _Maxima:
        return _max_pool(out, x, sliding(out, x, rank, *settings[:4]))

    @decomposes(f"avg_pool{rank}d")
    def average_pool(out: Layout, x: Tensor, *settings: Any) -> Tensor:
        size, stride, padding, _, counts_padding, divisor = settings
        margins = (list(padding) * rank)[:rank] if counts_padding else [0] * rank
        axes = sliding(out, x, rank, size, stride, padding, [1])
        return _average_pool(out, x, axes, margins, divisor)


_register(2)
_register(3)


@decomposes("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(out: Layout, x: Tensor, sizes: Sequence[int]) -> _Maxima:
    return _max_pool(out, x, adaptive(x, sizes))


@decomposes("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average_pool(out: Layout, x: Tensor, sizes: Sequence[int]) -> Tensor:
    return _average_pool(out, x, adaptive(x, sizes), [0] * len(sizes), None)
