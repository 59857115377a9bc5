"""The gradients of ops that read each element for a few nearby results: interpolation, `unfold`
and the pads that repeat. An axis at a time, each element collects from those results, which needs
no atomics and repeats bit for bit."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from operator import add, or_
from typing import NamedTuple

import torch

from torch_mlc.frontend.decompositions.reductions import total
from torch_mlc.frontend.decompositions.registry import Declined, axis_of, decomposes
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.fx.sizes import example_of, is_fixed, same
from torch_mlc.frontend.tensors.tensor import Tensor, aten, iota, maximum, minimum, where
from torch_mlc.indexing import Expr, Index, ceil_div

_MAX_UNROLLED = 9
# Up to this size, rounding to f32 moves a position by less than the slack.
_MAX_SIZE, _SLACK = 1 << 19, Fraction(1, 4)
_CUBIC = -0.75
_HALF = Fraction(1, 2)


class _Candidates(NamedTuple):
    """Element `i` may have been read for `length` results, from `first(i)` on."""

    first: Callable[[Expr], Expr]
    length: int

    @staticmethod
    def between(step: Fraction, low: Fraction, high: Fraction) -> "_Candidates":
        """From `i * step + low` to before `i * step + high`."""
        unit = math.lcm(step.denominator, low.denominator)
        start, rest = divmod(int(low * unit) + unit - 1, unit)
        slope = int(step * unit)
        return _Candidates(lambda i: (i * slope + rest) // unit + start, math.ceil(high - low))


def _summed(count: int, terms: Callable[[int, int], Tensor]) -> Tensor:
    """`terms(start, length)` has that many of them along a last axis."""
    runs = [(0, count)] if count > _MAX_UNROLLED else [(n, 1) for n in range(count)]
    parts = (terms(*run) for run in runs)
    return reduce(add, (total(x, [x.rank - 1]).reshape(x.shape[:-1]) for x in parts))


def _on_axis(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, to be broadcast along `axis` of `rank` axes."""
    return x.reshape([*x.shape, *[1] * (rank - 1 - axis)])


@decomposes("mlc.interpolation_gradient")
def interpolation_gradient(
    out: Layout,
    grad: Tensor,
    shape: Sequence[int],
    mode: str,
    aligns_corners: bool,
    factors: Sequence[float],
) -> Tensor:
    grad = grad.widened()
    for axis in range(2, grad.rank):
        factor = factors[axis - 2] if factors else None
        grad = _resampled(grad, axis, out.shape[axis], mode, aligns_corners, factor)
    return grad


def _resampled(
    grad: Tensor, axis: int, size: int, mode: str, aligns_corners: bool, factor: float | None
) -> Tensor:
    results, is_nearest = grad.shape[axis], "nearest" in mode
    if size > _MAX_SIZE or results > _MAX_SIZE:
        raise Declined("an axis is so long that f32 cannot place its pixels")
    if aligns_corners:
        step = _ratio(results - 1, size - 1)
    else:
        step = Fraction(factor).limit_denominator(1 << 24) if factor else _ratio(results, size)
    place = iota([results], 0).to(torch.float32 if is_nearest else grad.dtype)
    # As the forward pass rounds it: `(place + shift) / step - back`.
    shift = _HALF * (mode != "nearest" and not aligns_corners)
    back = shift * (not is_nearest)
    source = (place + float(shift)) * (float(1 / step) if step else 0.0) - float(back)
    taps = _taps(source, size, mode)
    before, after = len(taps) // 2, (len(taps) + 1) // 2
    is_exact = (step.numerator * step.denominator).bit_count() == 1
    slack = _SLACK * (not is_exact)
    low, high = (back - before) * step - shift - slack, (back + after) * step - shift + slack
    reach = _Candidates.between(step, low, high) if step else _Candidates(lambda i: i * 0, results)

    def terms(start: int, length: int) -> Tensor:
        def seen(x: Tensor) -> Tensor:
            def index(i: Index) -> Index:
                return *i[:axis], reach.first(i[axis]) + start + i[-1], *i[axis + 1 : -1]

            return x.view((*x.shape[:axis], size, *x.shape[axis + 1 :], length), index, padded=True)

        def for_each(x: Tensor) -> Tensor:
            return seen(x.reshape([results if a == axis else 1 for a in range(grad.rank)]))

        own = _on_axis(iota([size], 0), axis, grad.rank + 1)
        hits = [for_each(position).eq(own) for position, _ in taps]
        shares = seen(grad)
        if not is_nearest:  # At a border, several taps read one pixel.
            weights = (where(hit, for_each(w), 0) for hit, (_, w) in zip(hits, taps, strict=True))
            shares = shares * reduce(add, weights)
        return where(reduce(or_, hits), shares, 0)

    return _summed(reach.length, terms)


def _ratio(results: int, size: int) -> Fraction:
    """Zero if either is."""
    ratio = Fraction(example_of(results), example_of(size) or 1) * bool(example_of(size))
    is_constant = ratio and same([results * ratio.denominator], [size * ratio.numerator])
    if not is_fixed(results, size) and not is_constant:
        raise Declined("the ratio of its sizes changes")
    return ratio


def _taps(source: Tensor, size: int, mode: str) -> list[tuple[Tensor, Tensor]]:
    """The pixels that each result reads, in order, with their weights."""
    source = source if mode == "bicubic" else maximum(source, 0)
    whole = aten("floor", source)
    part = source - whole
    if "nearest" in mode:
        weights = [source.like(1)]
    elif mode != "bicubic":
        weights = [1 - part, part]
    else:
        weights = [_far(part + 1), _near(part), _near(1 - part), _far(2 - part)]
    first = whole.to(torch.int32) - (len(weights) - 1) // 2
    return [(minimum(maximum(first + n, 0), size - 1), w) for n, w in enumerate(weights)]


def _near(x: Tensor) -> Tensor:
    """Keys's cubic kernel, up to a distance of one."""
    return (x * (_CUBIC + 2) - (_CUBIC + 3)) * x * x + 1


def _far(x: Tensor) -> Tensor:
    return ((x * _CUBIC - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC


def _folded(
    x: Tensor, axis: int, tap_axis: int, size: int, step: int, gap: int = 1, pad: int = 0
) -> Tensor:
    """`x` has windows along `axis`, whose tap `t` of window `w` lies at `w * step + t * gap - pad`.
    Adds each to its place, and leaves `tap_axis` with a size of one."""
    shape = [size if a == axis else 1 if a == tap_axis else n for a, n in enumerate(x.shape)]
    count = ceil_div((x.shape[tap_axis] - 1) * gap + 1, step)

    def terms(start: int, length: int) -> Tensor:
        def index(i: Index) -> Index:
            back, place = i[-1] + start, i[axis] + pad
            offset = place % step + back * step
            # An offset between two taps lies beyond the last.
            tap = offset // gap + offset % gap * x.shape[tap_axis]
            moved = {axis: place // step - back, tap_axis: tap}
            return tuple(moved.get(a, i[a]) for a in range(x.rank))

        return x.view((*shape, length), index, padded=True)

    return _summed(count, terms)


@decomposes("unfold_backward")
def unfold_backward(
    out: Layout, grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int
) -> Tensor:
    if not out.shape:
        return grad.reshape([])
    axis = axis_of(dim, len(out.shape))
    return _folded(grad.widened(), axis, grad.rank - 1, out.shape[axis], step).reshape(out.shape)


@decomposes("col2im")
def col2im(out: Layout, x: Tensor, shape: Sequence[int], *settings: Sequence[int]) -> Tensor:
    """`settings` are the window's size, dilation, padding and stride."""
    if not x.is_float:
        raise Declined("it does not add floats")
    axes = [*zip(out.shape[-2:], *(list(pair) * 2 for pair in settings), strict=False)]
    windows = [(n + 2 * pad - gap * (taps - 1) - 1) // step + 1 for n, taps, gap, pad, step in axes]
    x = x.widened().reshape([*out.shape[:-2], *(axis[1] for axis in axes), *windows])
    for axis, (size, _, gap, pad, step) in enumerate(axes, x.rank - 2):
        x = _folded(x, axis, axis - 2, size, step, gap, pad)
    return x.reshape(out.shape)


def _unpadded(
    grad: Tensor,
    x: Tensor,
    pad: Sequence[int],
    borders: Callable[[Tensor, int, Tensor, int, int], Tensor],
) -> Tensor:
    if min(pad) < 0:
        raise Declined("its padding is negative")
    grad = grad.widened()
    for n, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if before or after:
            axis = x.rank - 1 - n
            place = _on_axis(iota([x.shape[axis]], 0), axis, x.rank)
            outside = borders(grad, axis, place, before, after)
            grad = grad.narrow(axis, before, x.shape[axis]) + outside
    return grad


@decomposes("reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward")
def reflection_pad_backward(out: Layout, grad: Tensor, x: Tensor, pad: Sequence[int]) -> Tensor:
    def mirrored(grad: Tensor, axis: int, place: Tensor, before: int, after: int) -> Tensor:
        size = x.shape[axis]
        left = grad.along(axis, size, lambda i: before - i, padded=True)
        right = grad.along(axis, size, lambda i: before + 2 * (size - 1) - i, padded=True)
        return where(place > 0, left, 0) + where(place < size - 1, right, 0)

    return _unpadded(grad, x, pad, mirrored)


@decomposes("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad_backward(out: Layout, grad: Tensor, x: Tensor, pad: Sequence[int]) -> Tensor:
    def repeated(grad: Tensor, axis: int, place: Tensor, before: int, after: int) -> Tensor:
        size = x.shape[axis]
        left = total(grad.narrow(axis, 0, before), [axis])
        right = total(grad.narrow(axis, before + size, after), [axis])
        return where(place.eq(0), left, 0) + where(place.eq(size - 1), right, 0)

    return _unpadded(grad, x, pad, repeated)
