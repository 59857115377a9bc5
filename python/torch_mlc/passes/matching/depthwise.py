"""A depthwise convolution as a stencil: pointwise work with a term for each tap."""

import itertools
import math
from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution, first_tap
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    ZERO,
    Expr,
    Index,
    Shape,
    as_expr,
    ceil_div,
    dense_strides,
    identity_index,
    linearize,
    product,
)
from torch_mlc.ir import builder, graph_builder
from torch_mlc.ir.buffers import compute_type, read_buffer, tensor_type
from torch_mlc.ir.operands import named

_MAX_UNROLLED_TAPS, _MAX_BANDS = 128, 8
# A longer run of pixels would take more registers than it saves loads.
_MAX_RUN = 7
# Loading more taps for each result takes longer than storing the image once.
_MAX_SHUFFLED_TAPS = 16


def depthwise_sums(op: ir.Operation, found: Convolution, shapes: Shapes) -> ir.Value:
    """The taps are unrolled, so that neighbouring results can share their loads. A large window
    is summed in bands, each short enough for a kernel. A huge one is a reduction."""
    factors = (_transposed_windows if found.is_transposed else _windows)(op, found, shapes)
    whole, sizes = shapes.of(factors[0]), shapes.sizes
    window = whole[len(found.shape) :]
    if (count := product(window).constant) is None or count > _MAX_BANDS * _MAX_UNROLLED_TAPS:
        terms = _unrolled(factors, whole, [()], sizes)
        zeros = graph_builder.splat(0, terms.type.element_type, found.shape, sizes)
        return graph_builder.reduce_into(f"arith.add{_kind(terms)}", terms, zeros)
    taps, band = _each_tap(window), ceil_div(count, ceil_div(count, _MAX_UNROLLED_TAPS))
    sums = _unrolled(factors, found.shape, taps[:band], sizes)
    for start in range(band, count, band):
        sums = _unrolled(factors, found.shape, taps[start : start + band], sizes, sums)
    return sums


def sums_by_tap(op: ir.Operation, found: Convolution, shapes: Shapes) -> ir.Value:
    """The filters' gradient, as a reduction for each tap. These share a kernel, and each of their
    terms is a run of neighbouring pixels, so that one load serves several taps."""
    given, (batch, channels, *lines, width), sizes = named(op), found.shape, shapes.sizes
    image = graph_builder.pad(given.image, shapes.of(given.image), 2, found.padding, sizes)
    run = max(n for n in range(1, _MAX_RUN + 1) if width.is_multiple_of(n))
    shape, space = shapes.of(op.result), (channels, batch, *lines, width // run)

    def pixel(i: Index) -> list[Expr]:
        return [*i[2:-2], i[-2] * run + i[-1]]

    def sum_at(tap: Index) -> ir.Value:
        def cell(i: Index) -> list[Expr]:
            return [i[1], i[0] // found.outputs, *found.place(pixel(i), tap)]

        factors = [gradient, graph_builder.view(image, whole, cell, sizes)]
        terms = _unrolled(factors, space, [(n,) for n in range(run)], sizes)
        zeros = graph_builder.splat(0, terms.type.element_type, space[:1], sizes)
        sums = graph_builder.reduce_into(f"arith.add{_kind(terms)}", terms, zeros)
        return graph_builder.view(sums, shape, lambda i: i[:1], sizes)

    def pick(found: ir.Value, *others: ir.Value) -> ir.Value:
        point, i64 = identity_index(shape), builder.integer_type(64)
        tap = graph_builder.index_at(linearize(point[2:], dense_strides(shape[2:])), point, sizes)
        tap = builder.cast("arith.index_cast", tap, i64)
        for number, other in enumerate(others, 1):
            is_own = builder.compare("eq", tap, builder.constant(i64, number))
            found = builder.select(is_own, other, found)
        return found

    whole = (*space, as_expr(run))
    gradient = graph_builder.view(given.gradient, whole, lambda i: [i[1], i[0], *pixel(i)], sizes)
    sums = [sum_at(tuple(map(as_expr, tap))) for tap in _each_tap(found.taps)]
    return graph_builder.pointwise(sums, sums[0].type, shape, sizes, pick)


def _each_tap(window: Shape) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(size.high) for size in window)))


def _windows(op: ir.Operation, found: Convolution, shapes: Shapes) -> list[ir.Value]:
    """The image and the filters, at each element of the result and each tap."""
    given, rank, sizes = named(op), len(found.shape), shapes.sizes
    image, shape = given.image, shapes.of(given.image)
    if product(found.taps).hint > _MAX_SHUFFLED_TAPS and _has_shuffled_pixels(image, shapes):
        strides = read_buffer(op.attributes["buffer"], op.result.type).strides
        order = tuple(sorted(range(rank), key=lambda axis: -strides[axis].hint))
        image = graph_builder.materialize(image, dense_spec(shape, image.type.element_type, order))
    image = graph_builder.pad(image, shape, 2, found.padding, sizes)

    def cell(i: Index) -> list[Expr]:
        return [i[0], i[1] // found.outputs, *found.place(i[2:rank], i[rank:])]

    whole = (*found.shape, *found.taps)
    return [
        graph_builder.view(image, whole, cell, sizes),
        graph_builder.view(given.filters, whole, lambda i: [i[1], ZERO, *i[rank:]], sizes),
    ]


def _has_shuffled_pixels(image: ir.Value, shapes: Shapes) -> bool:
    """Whether its views take a pixel's place apart, so that no patch would find shared loads."""
    point = identity_index(shapes.of(image))
    *_, base = through_views(image, point, shapes)
    offset = linearize(base.place, dense_strides(shapes.of(base.value)))
    terms = (Expr({monomial: 1}) for monomial in offset.terms)
    return any(term.divisions and any(map(term.depends_on, point[2:])) for term in terms)


def _transposed_windows(op: ir.Operation, found: Convolution, shapes: Shapes) -> list[ir.Value]:
    """Only taps a period apart reach the same pixel, so a window has those of its pixel's phase.
    Where a phase lacks a tap, both factors are zero: an infinity must not meet a zero there."""
    given, rank, sizes = named(op), len(found.shape), shapes.sizes
    commons = [*map(math.gcd, found.stride, found.dilation)]
    periods = [stride // common for stride, common in zip(found.stride, commons, strict=True)]

    def sources(i: Index) -> tuple[list[Expr], list[Expr]]:
        pixels, taps = [], []
        for axis, (common, period) in enumerate(zip(commons, periods, strict=True)):
            place, gap = i[2 + axis] + found.padding[axis], found.dilation[axis] // common
            first = first_tap(place, found.stride[axis], found.dilation[axis])
            pixels.append((place // common - first * gap) // period - i[rank + axis] * gap)
            taps.append(first + i[rank + axis] * period + place % common * found.taps[axis])
        return pixels, taps

    def in_image(i: Index) -> list[Expr]:
        return [i[0], i[1] // found.outputs, *itertools.chain(*sources(i))]

    def in_filters(i: Index) -> list[Expr]:
        return [i[1] // found.outputs, i[1] % found.outputs, *sources(i)[1]]

    shape = (*shapes.of(given.image), *found.taps)
    for_each_tap = graph_builder.view(given.image, shape, lambda i: i[:rank], sizes)
    window = (as_expr(n.ceil_div(period)) for n, period in zip(found.taps, periods, strict=True))
    whole, taps_first = (*found.shape, *window), (*range(2, rank), 0, 1)
    # Neighbouring channels then load their weights together, whichever tap that is.
    spec = dense_spec(shapes.of(given.filters), given.filters.type.element_type, taps_first)
    filters = graph_builder.materialize(given.filters, spec)
    return [
        graph_builder.view(for_each_tap, whole, in_image, sizes, padded=True),
        graph_builder.view(filters, whole, in_filters, sizes, padded=True),
    ]


def _unrolled(
    factors: Sequence[ir.Value],
    space: Shape,
    taps: Sequence[Sequence[int]],
    sizes: Sequence[ir.Value],
    *so_far: ir.Value,
) -> ir.Value:
    """One generic over `space`, which adds the two factors' products at these places of their last
    axes to any sums so far."""
    element, kind = compute_type(factors[0].type.element_type), _kind(factors[0])
    same = ir.AffineMap.get_identity(len(space))
    ends = ([*same.results, *map(ir.AffineConstantExpr.get, tap)] for tap in taps)
    maps = [ir.AffineMap.get(len(space), 0, end) for end in ends for _ in factors]
    empty = graph_builder.empty_tensor(tensor_type(space, element), space, sizes)
    inputs = [*[*factors] * len(taps), *so_far]
    op, block = builder.generic(inputs, [empty], [*maps, *[same] * (len(so_far) + 1)])
    with ir.InsertionPoint(block):
        *scalars, _ = block.arguments
        wide = [x if x.type == element else builder.cast("arith.extf", x, element) for x in scalars]
        total = wide.pop() if so_far else None
        for pair in zip(wide[::2], wide[1::2], strict=True):
            if total is None:
                total = builder.value(f"arith.mul{kind}", pair)
            elif kind == "f":
                total = builder.value("math.fma", [*pair, total])
            else:
                total = builder.value("arith.addi", [total, builder.value("arith.muli", pair)])
        assert total is not None
        builder.create("linalg.yield", [total])
    return op.result


def _kind(tensor: ir.Value) -> str:
    return "f" if isinstance(tensor.type.element_type, ir.FloatType) else "i"
