"""Writes a convolution as the implicit GEMM or the stencil that a kernel computes."""

import itertools
from collections.abc import Callable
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
    delinearize,
    product,
)
from torch_mlc.ir import builder, casts, graph_builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import replace
from torch_mlc.passes.matching.depthwise import depthwise_sums
from torch_mlc.passes.matching.window_folding import CHANNEL_MULTIPLE, Folding
from torch_mlc.passes.scheduling.kernel_usage import SECTOR
from torch_mlc.targets.description import Target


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
            if found.is_transposed and not found.is_depthwise:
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
            sums = depthwise_sums(self._op, found, self._shapes)
        else:
            sums = self._implicit_gemm(CHANNEL_MULTIPLE if is_copied else 1)
        if (bias := named(self._op).bias) is not None:
            wide = casts.widened(bias, found.shape[1:2], sizes)
            sums = self._each("add", sums, self._view(wide, found.shape, lambda i: [i[1]]))
        return casts.rounded_like(sums, self._op.result, found.shape, sizes)

    def _implicit_gemm(self, multiple: int) -> ir.Value:
        """A lone group has no loop, and no axis in the operands."""
        found, rank, sizes = self._found, len(self._found.taps), self._shapes.sizes
        (batch, _, *pixels), outputs = found.shape, found.outputs
        folding = Folding(found, multiple)
        grouped, looped = folding.groups, folding.looped

        def in_filters(i: Index) -> list[Expr]:
            (*taps, channel), group = delinearize(i[-1], folding.cell), i[0] if grouped else ZERO
            return [group * outputs + i[-2 - looped], channel, *i[-1 - looped : -1], *taps]

        def indices(point: Index) -> graph_builder.Indices:
            loops, counts = iter(point), (1, len(grouped), rank, 1, looped, 1)
            n, g, pixel, output, tap, channel = (list(itertools.islice(loops, c)) for c in counts)
            window = n + g + folding.place(pixel, tap) + channel
            return window, g + output + tap + channel, n + pixel + g + output

        image = folding.image(self._image, self._shapes)
        shape = (*grouped, outputs, *found.taps[:looped], product(folding.cell))
        filters = folding.filled(self._view(self._filters, shape, in_filters), self._shapes)
        loops = (batch, *grouped, *pixels, outputs, *found.taps[:looped], folding.channels)
        image = folding.with_margins(image, self._shapes)
        sums = graph_builder.contraction(image, filters, loops, indices, sizes, found.allows_tf32)

        def channels_first(i: Index) -> list[Expr]:
            return [i[0], *i[2:], *((i[1] // outputs, i[1] % outputs) if grouped else i[1:2])]

        return self._view(sums, found.shape, channels_first)

    def _view(
        self, tensor: ir.Value, shape: Shape, index: Callable[[Index], list[Expr]]
    ) -> ir.Value:
        return graph_builder.view(tensor, shape, index, self._shapes.sizes)

    def _each(self, name: str, left: ir.Value, right: ir.Value) -> ir.Value:
        def compute(*elements: ir.Value) -> ir.Value:
            return builder.value(f"arith.{name}{self._kind}", elements)

        shape, sizes = self._shapes.of(left), self._shapes.sizes
        return graph_builder.pointwise([left, right], left.type, shape, sizes, compute)
