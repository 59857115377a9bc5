"""Writes the gradient of a convolution's filters as the implicit GEMM that a kernel computes."""

import itertools
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution, convolution_of
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.operands import through_views
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    Expr,
    Index,
    as_expr,
    dense_strides,
    identity_index,
    linearize,
)
from torch_mlc.ir import casts, graph_builder
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import replace
from torch_mlc.passes.matching.depthwise import sums_by_tap
from torch_mlc.passes.matching.operand_storage import can_be_copied
from torch_mlc.passes.matching.stored_operands import StoredOperands
from torch_mlc.passes.matching.window_folding import CHANNEL_MULTIPLE, Folding
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class ExpandFiltersGradients(TargetPass):
    """Rewrites each `mlc.filters_gradient` as a contraction of views, whose M is the taps and the
    input channels, whose N is the filters, and whose K is the pixels of the whole batch.

        mlc.filters_gradient(%x, %w, %g)   ->   contraction of (padded view %x), (view %g)

    Tensor cores read half precision along M and N too. So on a GPU both operands are stored
    channels-last, unless they lie so, with a multiple of 8 channels in each group. A few channels
    take in the taps of the window's last axes first. That of a depthwise convolution stays a
    reduction: on a GPU and for a small window, one for each tap.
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
            with ir.InsertionPoint(op), op.location:
                if target.is_gpu and found.has_small_window:
                    sums = sums_by_tap(op, found, shapes)
                else:
                    is_half = found.dtype in ("float16", "bfloat16")
                    is_copied = target.is_gpu and is_half and not found.is_depthwise
                    sums = _implicit_gemm(op, found, shapes, stored if is_copied else None)
                result = casts.rounded_like(sums, op.result, shapes.of(op.result), shapes.sizes)
            shapes.forget(op)
            replace(op, [result])


def _implicit_gemm(
    op: ir.Operation, found: Convolution, shapes: Shapes, stored: StoredOperands | None
) -> ir.Value:
    """With `stored`, the operands are read 16 bytes at a time."""
    (batch, _, *pixels), rank, sizes = found.shape, len(found.taps), shapes.sizes
    multiple = CHANNEL_MULTIPLE if stored else 1
    folding = Folding(found, multiple)
    grouped, looped = folding.groups, folding.looped
    outputs = Folding(_of_gradient(found), multiple)
    image = _operand(named(op).image, folding, shapes, stored)
    gradient = _operand(named(op).gradient, outputs, shapes, stored)

    def indices(point: Index) -> graph_builder.Indices:
        loops, counts = iter(point), (looped, len(grouped), 1, 1, 1, rank)
        tap, g, channel, output, n, pixel = ([*itertools.islice(loops, c)] for c in counts)
        window = n + g + folding.place(pixel, tap) + channel
        return window, n + g + pixel + output, tap + g + channel + output

    def in_sums(i: Index) -> list[Expr]:
        channel = linearize((*i[2 + looped :], i[1]), dense_strides(folding.cell))
        output = [i[0] // found.outputs, i[0] % found.outputs] if grouped else i[:1]
        return [*i[2 : 2 + looped], *output[:-1], channel, output[-1]]

    loops = (*found.taps[:looped], *grouped, folding.channels, outputs.channels, batch, *pixels)
    image = folding.with_margins(image, shapes)
    sums = graph_builder.contraction(image, gradient, loops, indices, sizes, found.allows_tf32)
    return graph_builder.view(sums, shapes.of(op.result), in_sums, sizes)


def _of_gradient(found: Convolution) -> Convolution:
    """The gradient is read as would be the image of a window of one tap."""
    ones, zeros = ((n,) * len(found.taps) for n in (1, 0))
    return found._replace(
        inputs=found.outputs, taps=tuple(map(as_expr, ones)), stride=ones, padding=zeros
    )


def _operand(
    image: ir.Value, folding: Folding, shapes: Shapes, stored: StoredOperands | None
) -> ir.Value:
    shape, element = shapes.of(image), image.type.element_type
    if stored is None:
        return folding.image(image, shapes)
    if folding.cell != (folding.channels,):
        folded = folding.image(image, shapes)
        return stored.stored(folded, dense_spec(shapes.of(folded), element))
    point = identity_index(shape)
    *_, base = through_views(image, point, shapes)
    if not (base.value in stored.specs and can_be_copied(base, stored.specs[base.value], point[1])):
        image = stored.stored(image, dense_spec(shape, element, (0, *range(2, len(shape)), 1)))
    return folding.image(image, shapes)
