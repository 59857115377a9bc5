"""Writes a convolution as the implicit GEMM or the stencil that a kernel computes."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution, convolution_of
from torch_mlc.analysis.kernel.epilogues import pointwise_end
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    ZERO,
    Expr,
    Index,
    Shape,
    as_expr,
    ceil_div,
    delinearize,
    product,
)
from torch_mlc.ir import builder, casts, graph_builder
from torch_mlc.ir.buffers import compute_type, element_bytes, tensor_type
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import replace
from torch_mlc.passes.matching.operand_storage import MAX_GROWTH
from torch_mlc.passes.scheduling.kernel_usage import SECTOR
from torch_mlc.targets.description import Target

# Of 16-bit elements, this many make the 16 bytes that a GPU copies at a time.
_CHANNEL_MULTIPLE = 8
_MAX_UNROLLED_TAPS, _MAX_BANDS = 128, 8
# Storing an element and reading it from memory takes as long as so many reads from the L2 cache.
_STORING = 3


@dataclass(frozen=True)
class ExpandConvolutions(TargetPass):
    """Rewrites each `mlc.convolution` as a contraction of views: an implicit GEMM, whose M is the
    pixels, whose N is the filters, and whose K is the taps and the input channels.

        mlc.convolution(%x, %w)   ->   contraction of (padded view %x), (view %w)

    On a GPU, the channels are padded with zeros to a multiple of 8, and a few take in the taps of
    the window's last axes first. A depthwise convolution has no channels to sum over, and becomes
    pointwise work with a term for each tap. The pointwise work after any other grouped one gets an
    axis for the groups, so that it can be the epilogue.
    """

    name = "mlc-expand-convolutions"

    def run_for(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)
        ops = find_operations(entry, ["mlc.convolution"])
        if not ops:
            return
        shapes, grouped = Shapes(entry), []
        for op in ops:
            found = convolution_of(op, shapes)
            if found.is_transposed:
                raise error_at(op, "run mlc-split-transposed-convolutions first")
            with ir.InsertionPoint(op), op.location:
                result = _Expander(op, found, shapes).build(target)
            shapes.forget(op)
            replace(op, [result])
            if target.is_gpu and found.groups > 1 and not found.is_depthwise:
                grouped.append((result, found))
        for result, found in grouped:
            _split_channels(pointwise_end(result, shapes), found, shapes)


def _split_channels(value: ir.Value, found: Convolution, shapes: Shapes) -> None:
    """Computes the value with an axis for the groups. Only so can it be the matmul's epilogue,
    since a kernel places a value by an order of its axes, and the groups are the matmul's batch."""
    (batch, _, *pixels), outputs, sizes = found.shape, found.outputs, shapes.sizes
    shape, element = (batch, *pixels, as_expr(found.groups), outputs), value.type.element_type
    op = value.owner.operation
    with ir.InsertionPoint.after(op), op.location:
        moved = graph_builder.view(
            value, shape, lambda i: [i[0], i[-2] * outputs + i[-1], *i[1:-2]], sizes
        )
        split = graph_builder.pointwise([moved], moved.type, shape, sizes, lambda x: x)
        # Otherwise tiles of different groups would each write a part of a sector.
        if (outputs * element_bytes(element)).is_multiple_of(SECTOR):
            split = graph_builder.materialize(split, dense_spec(shape, element))
        joined = graph_builder.view(
            split, found.shape, lambda i: [i[0], *i[2:], i[1] // outputs, i[1] % outputs], sizes
        )
    value.replace_all_uses_except(joined, moved.owner.operation)


class _Expander:
    def __init__(self, op: ir.Operation, found: Convolution, shapes: Shapes) -> None:
        self._op, self._found, self._shapes = op, found, shapes
        self._image, self._filters = named(op).image, named(op).filters
        self._kind = "f" if isinstance(op.result.type.element_type, ir.FloatType) else "i"

    def build(self, target: Target) -> ir.Value:
        found, sizes = self._found, self._shapes.sizes
        is_copied = target.is_gpu and found.dtype in ("float16", "bfloat16", "float32")
        if found.is_depthwise:
            sums = self._depthwise()
        else:
            sums = self._implicit_gemm(_CHANNEL_MULTIPLE if is_copied else 1)
        if (bias := named(self._op).bias) is not None:
            wide = casts.widened(bias, found.shape[1:2], sizes)
            sums = self._each("add", sums, self._view(wide, found.shape, lambda i: [i[1]]))
        return casts.rounded_like(sums, self._op.result, found.shape, sizes)

    def _implicit_gemm(self, multiple: int) -> ir.Value:
        """A lone group has no loop, and no axis in the operands."""
        found, rank, sizes = self._found, len(self._found.taps), self._shapes.sizes
        (batch, _, *pixels), outputs, inputs = found.shape, found.outputs, found.inputs
        grouped, looped = [as_expr(found.groups)] * (found.groups > 1), self._looped_axes(multiple)
        cell = (*found.taps[looped:], inputs)
        channels = _rounded_up(product(cell), multiple)

        def group(index: Sequence[Expr]) -> Expr:
            return index[0] if grouped else ZERO

        def in_image(i: Index) -> list[Expr]:
            (*taps, channel), spatial = delinearize(i[-1], cell), i[-1 - rank : -1]
            place = self._place(spatial, [*[ZERO] * looped, *taps])[looped:]
            return [i[0], group(i[1:]) * inputs + channel, *spatial[:looped], *place]

        def in_filters(i: Index) -> list[Expr]:
            *taps, channel = delinearize(i[-1], cell)
            return [group(i) * outputs + i[-2 - looped], channel, *i[-1 - looped : -1], *taps]

        # The margins of a folded axis are stored, and those of a looped one are not.
        margins = [found.padding[axis] * (axis >= looped) for axis in range(rank)]
        spatial = (*self._shapes.of(self._image)[2 : 2 + looped], *pixels[looped:])
        shape = (batch, *grouped, *spatial, product(cell))
        image = self._channels_last(
            self._padded(self._image, 2, margins), shape, in_image, channels
        )
        shape = (*grouped, outputs, *found.taps[:looped], product(cell))
        filters = self._channels_last(self._filters, shape, in_filters, channels)

        def indices(point: Index) -> graph_builder.Indices:
            loops, counts = iter(point), (1, len(grouped), rank, 1, looped, 1)
            n, g, pixel, output, tap, channel = (list(itertools.islice(loops, c)) for c in counts)
            place = self._place(pixel, [*tap, *[ZERO] * (rank - looped)])[:looped]
            window = n + g + place + pixel[looped:] + channel
            return window, g + output + tap + channel, n + pixel + g + output

        loops = (batch, *grouped, *pixels, outputs, *found.taps[:looped], channels)
        image = self._padded(image, 1 + len(grouped), found.padding[:looped])
        sums = graph_builder.contraction(image, filters, loops, indices, sizes, found.allows_tf32)

        def channels_first(i: Index) -> list[Expr]:
            return [i[0], *i[2:], *((i[1] // outputs, i[1] % outputs) if grouped else i[1:2])]

        return self._view(sums, found.shape, channels_first)

    def _looped_axes(self, multiple: int) -> int:
        """The window's other axes are folded into the channels, which is im2col along those. With 3
        channels, 7 taps then take 24 places and not 56. The choice moves the fewest elements."""
        found, rank = self._found, len(self._found.taps)
        if found.inputs.is_multiple_of(multiple) or product((*found.taps, found.inputs)).leaves:
            return rank
        moved = {}
        for looped in range(rank, -1, -1):
            channels = _rounded_up(product((*found.taps[looped:], found.inputs)), multiple).hint
            stored = channels * math.prod(found.stride[:looped])
            if looped == rank or stored <= MAX_GROWTH * found.inputs.hint * math.prod(found.stride):
                moved[looped] = _STORING * stored + channels * product(found.taps[:looped]).hint
        return min(moved, key=moved.__getitem__)

    def _channels_last(
        self, tensor: ir.Value, shape: Shape, index: Callable[[Index], list[Expr]], channels: Expr
    ) -> ir.Value:
        moved = self._view(tensor, shape, index)
        if channels == shape[-1]:
            return moved
        return graph_builder.pad_end(moved, (*shape[:-1], channels), self._shapes.sizes)

    def _depthwise(self) -> ir.Value:
        """The taps are unrolled, so that neighbouring results can share their loads. A large window
        is summed in bands, each short enough for a kernel. A huge one is a reduction."""
        found, rank, sizes = self._found, len(self._found.shape), self._shapes.sizes

        def cell(i: Index) -> list[Expr]:
            return [i[0], i[1] // found.outputs, *self._place(i[2:rank], i[rank:])]

        whole, count = (*found.shape, *found.taps), product(found.taps).constant
        windows = self._view(self._padded(self._image, 2, found.padding), whole, cell)
        weights = self._view(self._filters, whole, lambda i: [i[1], ZERO, *i[rank:]])
        if count is None or count > _MAX_BANDS * _MAX_UNROLLED_TAPS:
            terms = self._unrolled(windows, weights, whole, [()])
            zeros = graph_builder.splat(0, terms.type.element_type, found.shape, sizes)
            return graph_builder.reduce_into(f"arith.add{self._kind}", terms, zeros)
        taps = list(itertools.product(*(range(size.high) for size in found.taps)))
        band = ceil_div(count, ceil_div(count, _MAX_UNROLLED_TAPS))
        sums = self._unrolled(windows, weights, found.shape, taps[:band])
        for start in range(band, count, band):
            sums = self._unrolled(windows, weights, found.shape, taps[start : start + band], sums)
        return sums

    def _unrolled(
        self,
        left: ir.Value,
        right: ir.Value,
        space: Shape,
        taps: Sequence[Sequence[int]],
        *so_far: ir.Value,
    ) -> ir.Value:
        """One generic over `space`, which adds the two's products at these places of their last
        axes to any sums so far."""
        element, same = compute_type(left.type.element_type), ir.AffineMap.get_identity(len(space))
        ends = ([*same.results, *map(ir.AffineConstantExpr.get, tap)] for tap in taps)
        maps = [ir.AffineMap.get(len(space), 0, end) for end in ends for _ in (left, right)]
        empty = graph_builder.empty_tensor(tensor_type(space, element), space, self._shapes.sizes)
        inputs = [*[left, right] * len(taps), *so_far]
        op, block = builder.generic(inputs, [empty], [*maps, *[same] * (len(so_far) + 1)])
        with ir.InsertionPoint(block):
            *scalars, _ = block.arguments
            factors = [
                x if x.type == element else builder.cast("arith.extf", x, element) for x in scalars
            ]
            total = factors.pop() if so_far else None
            for pair in zip(factors[::2], factors[1::2], strict=True):
                if total is None:
                    total = builder.value(f"arith.mul{self._kind}", pair)
                elif self._kind == "f":
                    total = builder.value("math.fma", [*pair, total])
                else:
                    total = builder.value("arith.addi", [total, builder.value("arith.muli", pair)])
            assert total is not None
            builder.create("linalg.yield", [total])
        return op.result

    def _padded(self, image: ir.Value, first: int, padding: Sequence[int]) -> ir.Value:
        return graph_builder.pad(image, self._shapes.of(image), first, padding, self._shapes.sizes)

    def _place(self, pixel: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """In the padded image."""
        axes = zip(pixel, self._found.stride, tap, self._found.dilation, strict=True)
        return [p * stride + t * dilation for p, stride, t, dilation in axes]

    def _view(
        self, tensor: ir.Value, shape: Shape, index: Callable[[Index], list[Expr]]
    ) -> ir.Value:
        return graph_builder.view(tensor, shape, index, self._shapes.sizes)

    def _each(self, name: str, left: ir.Value, right: ir.Value) -> ir.Value:
        def compute(*elements: ir.Value) -> ir.Value:
            return builder.value(f"arith.{name}{self._kind}", elements)

        shape, sizes = self._shapes.of(left), self._shapes.sizes
        return graph_builder.pointwise([left, right], left.type, shape, sizes, compute)


def _rounded_up(size: Expr, multiple: int) -> Expr:
    return size if size.is_multiple_of(multiple) else size.ceil_div(multiple) * multiple
