"""Writes a transposed convolution as plain ones, which multiply by no inserted zeros."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.convolutions import Convolution, convolution_of, first_tap
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Expr, Index, as_expr, ceil_div, delinearize, dense_strides, linearize
from torch_mlc.ir import builder, casts, graph_builder
from torch_mlc.ir.buffers import buffer_attr, tensor_type
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import integers, replace


@dataclass(frozen=True)
class SplitTransposedConvolutions(Pass):
    """Rewrites each transposed `mlc.convolution` as convolutions of stride one.

        mlc.convolution(%x, %w) {stride = [2], output_padding}
          ->   interleaved view of mlc.convolution(%x, %w's even taps and odd taps, turned round)

    With a stride of `s`, only every `s`-th tap reaches a given pixel. So the pixels fall into
    phases, each a convolution by its own taps. Phases with equally many taps share one, as more
    filters. With a stride of one there is one phase, and the filters are only turned round.
    A strided depthwise one stays, since its stencil can pick the taps pixel by pixel.
    """

    name = "mlc-split-transposed-convolutions"

    def run(self, module: ir.Module) -> None:
        entry = entry_function(module)
        ops = find_operations(entry, ["mlc.convolution"])
        if not (ops := [op for op in ops if "output_padding" in op.attributes]):
            return
        shapes = Shapes(entry)
        for op in ops:
            found = convolution_of(op, shapes)
            if found.is_depthwise and max(found.stride) > 1:
                continue
            with ir.InsertionPoint(op), op.location:
                result = _split(op, found, shapes)
            shapes.forget(op)
            replace(op, [result])


class _Phases(NamedTuple):
    """Along one axis, the `phases` that have so many `taps`. A phase is known by its first tap.
    Tap `t` takes the image's pixel `i` to the result's `i * stride + t * dilation - padding`."""

    first: int
    phases: int
    taps: int
    stride: int
    dilation: int
    padding: int
    reach: int
    """How far the result goes beyond `stride` times the image's last pixel, with its padding."""

    @property
    def period(self) -> int:
        """From a tap to the next of its phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def gap(self) -> int:
        """The dilation of the plain convolution."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.gap

    @property
    def margin(self) -> int:
        """The least padding with which the plain convolution gives all that is needed."""
        last = self.first + self.phases - 1
        before = self.span - ceil_div(self.padding - last * self.dilation, self.stride)
        after = (self.reach - self.first * self.dilation) // self.stride
        return max(min(max(before, after), self.span), 0)

    def source(self, pixel: Expr) -> tuple[Expr, Expr]:
        """The phase and the pixel in the plain convolution. If it gives no part of this pixel of
        the result, the phase is out of range."""
        common, place = self.stride // self.period, pixel + self.padding
        tap = first_tap(place, self.stride, self.dilation)
        start = (place - tap * self.dilation) // self.stride
        return tap + place % common * self.period - self.first, start - self.span + self.margin


def _phases(taps: int, stride: int, dilation: int, padding: int, extra: int) -> Iterator[_Phases]:
    period, reach = stride // math.gcd(stride, dilation), dilation * (taps - 1) + extra - padding
    fewer, longer = divmod(taps, period)
    for first, count, own in ((0, longer, fewer + 1), (longer, period - longer, fewer)):
        if count and own:
            yield _Phases(first, count, own, stride, dilation, padding, reach)


def _split(op: ir.Operation, found: Convolution, shapes: Shapes) -> ir.Value:
    if any(size.leaves for size in found.taps):
        raise error_at(op, "a transposed convolution needs a window of fixed size")
    taps, extras = [size.high for size in found.taps], integers(op.attributes["output_padding"])
    axes = map(_phases, taps, found.stride, found.dilation, found.padding, extras)
    parts = [_part(op, found, phases, shapes) for phases in itertools.product(*axes)]
    if len(parts) == 1 and named(op).bias is None:
        return parts[0]
    shape, sizes = found.shape, shapes.sizes
    terms = [casts.widened(part, shape, sizes) for part in parts]
    if (bias := named(op).bias) is not None:
        wide = casts.widened(bias, shape[1:2], sizes)
        terms.append(graph_builder.view(wide, shape, lambda i: [i[1]], sizes))
    name = "arith.addf" if isinstance(op.result.type.element_type, ir.FloatType) else "arith.addi"

    def add(*scalars: ir.Value) -> ir.Value:
        return reduce(lambda *pair: builder.value(name, pair), scalars)

    total = graph_builder.pointwise(terms, terms[0].type, shape, sizes, add)
    return casts.rounded_like(total, op.result, shape, sizes)


def _part(
    op: ir.Operation, found: Convolution, axes: Sequence[_Phases], shapes: Shapes
) -> ir.Value:
    """In the result's shape, with zeros at the pixels of other phases."""
    image, sizes, element = named(op).image, shapes.sizes, op.result.type.element_type
    counts = [as_expr(axis.phases) for axis in axes]
    channels = (as_expr(found.groups), *counts, found.outputs)

    def in_filters(i: Index) -> list[Expr]:
        group, *phases, output = delinearize(i[0], channels)
        taps = (
            axis.first + phase + (axis.taps - 1 - tap) * axis.period
            for axis, phase, tap in zip(axes, phases, i[2:], strict=True)
        )
        return [group * found.inputs + i[1], output, *taps]

    batch, _, *given = shapes.of(image)
    pixels = [n + axis.margin * 2 - axis.span for n, axis in zip(given, axes, strict=True)]
    shape = (batch, math.prod(channels, start=as_expr(1)), *pixels)
    window = (shape[1], found.inputs, *(as_expr(axis.taps) for axis in axes))
    filters = graph_builder.view(named(op).filters, window, in_filters, sizes)
    attributes = {name: op.attributes[name] for name in ("groups", "tf32") if name in op.attributes}
    attributes |= {
        "stride": builder.integers_attr(1 for _ in axes),
        "padding": builder.integers_attr(axis.margin for axis in axes),
        "dilation": builder.integers_attr(axis.gap for axis in axes),
        "buffer": buffer_attr(dense_spec(shape, element)),
    }
    operands, types = [[image], [filters], []], [tensor_type(shape, element)]
    plain = builder.segmented("mlc.convolution", operands, types, attributes).result
    if shape == found.shape and max(found.stride) == 1:
        return plain

    def in_plain(i: Index) -> list[Expr]:
        channel = i[1] // found.outputs, *i[2 : 2 + len(axes)], i[1] % found.outputs
        return [i[0], linearize(channel, dense_strides(channels)), *i[2 + len(axes) :]]

    def by_phase(i: Index) -> list[Expr]:
        phases, places = zip(*map(_Phases.source, axes, i[2:]), strict=True)
        return [*i[:2], *phases, *places]

    apart = graph_builder.view(plain, (*found.shape[:2], *counts, *pixels), in_plain, sizes)
    return graph_builder.view(apart, found.shape, by_phase, sizes, padded=True)
