"""Scatter-adds in a fixed order, for where eager's results repeat bit for bit.

On a GPU, atomics land in any order. So the updates are sorted by their index, and each row of the
result sums a segment of them.
"""

import math
from collections.abc import Callable
from itertools import zip_longest

import torch

from torch_mlc.frontend.decompositions.gathers import gather, index_axes
from torch_mlc.frontend.decompositions.reductions import total
from torch_mlc.frontend.decompositions.scatter_op import Scatter, stored
from torch_mlc.frontend.decompositions.segments import checked, reduce_segments
from torch_mlc.frontend.fx.sizes import example_of, is_fixed
from torch_mlc.frontend.tensors.tensor import Tensor, by_device, iota, maximum, minimum, where
from torch_mlc.indexing import as_expr, ceil_div

# A merge sort's first runs, how many it merges at a time, and how many at most in its last step.
_FIRST_RUN, _WAYS, _LAST_WAYS = 256, 8, 32
_MIN_CHUNK = 32
# So few rows have long segments. Reading all the values for each takes less time than sorting does.
_FEW_ROWS, _FEW_TERMS = 64, 1 << 27


def sums_at(values: Tensor, indices: Tensor, size: int, start: float = 0) -> Tensor:
    """`size` rows, each `start` plus the rows of `values` that have its index."""
    picks = [indices.reshape([*indices.shape, *[1] * (values.rank - 1)]), *range(1, values.rank)]
    starts = Tensor((size, *values.shape[1:]), values.dtype, start)
    one_by_one = Scatter(values, picks, adds=True).onto(starts)
    if not values.is_float:
        return one_by_one
    is_small = (
        is_fixed(size) and size <= _FEW_ROWS and size * example_of(values.numel) <= _FEW_TERMS
    )
    keeps_sign = math.copysign(1, start) < 0  # A masked sum of no values is never -0.
    sums = (_masked_sums if is_small and not keeps_sign else _sorted_sums)(values, indices, size)
    return by_device(one_by_one, sums + start, is_for_speed=True)


def _masked_sums(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Each row sums all the values, with zeros for the others'."""
    ones = [1] * (values.rank - 1)
    rows = iota([size, 1, *ones], 0, torch.int64)
    terms = where(checked(indices, size).reshape([1, *indices.shape, *ones]).eq(rows), values, 0)
    return total(terms, [1]).reshape([size, *values.shape[1:]])


def _sorted_sums(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """A long segment would keep one thread busy, so its whole chunks are summed first."""
    count, place = values.shape[0], iota(indices.shape, 0, torch.int64)
    scale = 1 << as_expr(count).high.bit_length()
    keys = _sorted(checked(indices, size) * scale + place, size * scale)
    terms = index_axes(values, {0: keys & (scale - 1)})
    rows = iota([size + 1], 0, torch.int64)
    ends = stored(_count_below(rows * scale, count, lambda i: gather(keys, i.shape, [i])))
    starts, stops = (ends.narrow(0, n, size) for n in (0, 1))
    chunk = max(_MIN_CHUNK, 1 << (math.isqrt(example_of(count)).bit_length() - 1))
    if example_of(count) <= 4 * chunk:
        return reduce_segments(terms, [(starts, stops)])
    firsts = iota([ceil_div(count, chunk)], 0) * chunk
    first_row, last_row = (
        gather(keys, firsts.shape, [minimum(firsts + n, count - 1)]) // scale
        for n in (0, chunk - 1)
    )
    totals = reduce_segments(terms, [(firsts, where(first_row.eq(last_row), firsts + chunk, 0))])
    first, stop = (starts + (chunk - 1)) // chunk, stops // chunk
    head_end = minimum(first * chunk, stops)
    ragged = reduce_segments(terms, [(starts, head_end), (maximum(stop * chunk, head_end), stops)])
    return ragged + reduce_segments(totals, [(first, stop)])


def _sorted(keys: Tensor, limit: int) -> Tensor:
    """Of distinct keys below `limit`. A key's place among merged runs is the number below it."""
    count, runs = keys.shape[0], [1]
    while example_of(count) > runs[-1] * (_FIRST_RUN if len(runs) == 1 else _LAST_WAYS):
        runs.append(runs[-1] * (_FIRST_RUN if len(runs) == 1 else _WAYS))
    whole = ceil_div(count, runs[-1]) * runs[-1]
    place = iota([whole], 0, torch.int64)
    keys = where(place < count, keys.along(0, whole, lambda i: i, padded=True), place + limit)
    keys = stored(keys.to(torch.int32) if as_expr(limit + whole).high < 1 << 31 else keys)
    for run, length in zip_longest(runs, runs[1:]):
        keys = _merged(keys, run, length)
    return keys.narrow(0, 0, count).to(torch.int64)


def _merged(keys: Tensor, run: int, length: int | None) -> Tensor:
    """Sorted runs, merged into ones of `length`, or else into one."""
    count = keys.shape[0]
    groups, size = (count // length, length) if length else (1, count)
    space = [groups, size, size // run]
    runs = keys.reshape([groups, size // run, run])
    below = _count_below(
        keys.reshape([groups, size, 1]).expand(space),
        run,
        lambda i: gather(runs, space, [0, 2, i]) if run > 1 else runs.permute([0, 2, 1]),
    )
    places = total(below, [2]).reshape([groups, size]) + iota([groups, 1], 0, below.dtype) * size
    return Scatter(keys, [places.reshape([count])]).onto(Tensor(keys.shape, keys.dtype, 0))


def _count_below(bounds: Tensor, length: int, item: Callable[[Tensor], Tensor]) -> Tensor:
    """By binary search among `length` sorted items."""
    most = as_expr(length).high
    found = Tensor(bounds.shape, torch.int32 if most < 1 << 30 else torch.int64, 0)
    for bit in reversed(range(most.bit_length())):
        more = minimum(found + (1 << bit), length)
        found = where(item(more - 1) < bounds, more, found)
    return found
