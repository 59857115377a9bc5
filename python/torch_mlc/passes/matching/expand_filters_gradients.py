"""Writes the gradient of a convolution's filters as the implicit GEMM that a kernel computes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution, convolution_of
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ZERO, Expr, Index, as_expr, identity_index
from torch_mlc.ir import casts, graph_builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import replace
from torch_mlc.passes.matching.operand_storage import can_be_copied
from torch_mlc.passes.matching.stored_operands import StoredOperands
from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class ExpandFiltersGradients(TargetPass):
    """Rewrites each `mlc.filters_gradient` as a contraction of views, whose M is the taps and the
    input channels, whose N is the filters, and whose K is the pixels of the whole batch.

        mlc.filters_gradient(%x, %w, %g)   ->   contraction of (padded view %x), (view %g)

    Tensor cores read half precision along M and N too. So on a GPU both operands are stored
    channels-last, unless they lie so, with a multiple of 8 channels in each group. That of a
    depthwise convolution has one filter for a group, and so stays a reduction.
    """

    name = "mlc-expand-filters-gradients"

    def run_for(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)
        if not (ops := find_operations(entry, ["mlc.filters_gradient"])):
            return
        shapes = Shapes(entry)
        stored = StoredOperands(module, shapes)
        for op in ops:
            found = convolution_of(op, shapes)
            is_copied = found.dtype in ("float16", "bfloat16") and not found.is_depthwise
            with ir.InsertionPoint(op), op.location:
                operands = [named(op).image, named(op).gradient]
                if target.is_gpu and is_copied:
                    operands = [_stored(each, found.groups, shapes, stored) for each in operands]
                result = _summed(op, found, operands, shapes)
            shapes.forget(op)
            replace(op, [result])


def _stored(image: ir.Value, groups: int, shapes: Shapes, stored: StoredOperands) -> ir.Value:
    (batch, channels, *pixels), sizes = shapes.of(image), shapes.sizes
    own, multiple = channels // groups, FULL_ALIGNMENT // element_bytes(image.type.element_type)
    if not own.is_multiple_of(multiple):
        wider = own.ceil_div(multiple) * multiple
        image = graph_builder.view(
            _by_group(image, groups, shapes),
            (batch, wider * groups, *pixels),
            lambda i: [i[0], i[1] // wider, i[1] % wider, *i[2:]],
            sizes,
            padded=True,
        )
    point, order = identity_index(shapes.of(image)), (0, *range(2, 2 + len(pixels)), 1)
    *_, base = through_views(image, point, shapes)
    if base.value in stored.specs and can_be_copied(base, stored.specs[base.value], point[1]):
        return image
    return stored.stored(image, dense_spec(shapes.of(image), image.type.element_type, order))


def _summed(
    op: ir.Operation, found: Convolution, operands: Sequence[ir.Value], shapes: Shapes
) -> ir.Value:
    """The operands may have more channels in each group than the filters have."""
    (batch, _, *pixels), rank, sizes = found.shape, len(found.taps), shapes.sizes
    inputs, outputs = (shapes.of(each)[1] // found.groups for each in operands)
    image, gradient = (_by_group(each, found.groups, shapes) for each in operands)
    image = graph_builder.pad(image, shapes.of(image), 3, found.padding, sizes)

    def indices(point: Index) -> graph_builder.Indices:
        loops, counts = iter(point), (rank, 1, 1, 1, 1, rank)
        tap, group, channel, output, n, pixel = ([*itertools.islice(loops, c)] for c in counts)
        axes = zip(pixel, found.stride, tap, found.dilation, strict=True)
        window = [p * stride + t * dilation for p, stride, t, dilation in axes]
        return n + group + channel + window, n + group + output + pixel, point[: rank + 3]

    loops = (*found.taps, as_expr(found.groups), inputs, outputs, batch, *pixels)
    sums = graph_builder.contraction(image, gradient, loops, indices, sizes, found.allows_tf32)

    def in_sums(i: Index) -> list[Expr]:
        group = i[0] // found.outputs if found.groups > 1 else ZERO
        return [*i[2:], group, i[1], i[0] - group * found.outputs]

    shape = shapes.of(op.result)
    filters = graph_builder.view(sums, shape, in_sums, sizes)
    return casts.rounded_like(filters, op.result, shape, sizes)


def _by_group(image: ir.Value, groups: int, shapes: Shapes) -> ir.Value:
    batch, channels, *pixels = shapes.of(image)
    own = channels // groups
    shape = (batch, as_expr(groups), own, *pixels)
    return graph_builder.view(
        image, shape, lambda i: [i[0], i[1] * own + i[2], *i[3:]], shapes.sizes
    )
