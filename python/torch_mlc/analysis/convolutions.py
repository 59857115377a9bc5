"""The sizes and settings of an `mlc.convolution`, or of that behind an `mlc.filters_gradient`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Expr, Shape, product
from torch_mlc.ir.buffers import dtype_of
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import integers

CONVOLUTION_OPS = ("mlc.convolution", "mlc.filters_gradient")
_SMALL_WINDOW = 9


class Convolution(NamedTuple):
    """`shape` is the result's. `outputs` and `inputs` are the channels of one group."""

    dtype: str
    shape: Shape
    groups: int
    outputs: Expr
    inputs: Expr
    taps: Shape
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    is_transposed: bool
    allows_tf32: bool

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == 1

    @property
    def has_small_window(self) -> bool:
        """Whether it is depthwise, and a thread has the registers for a sum at each tap."""
        return self.is_depthwise and product(self.taps).high <= _SMALL_WINDOW

    def place(self, pixel: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """In the padded image, what this tap reads for this pixel of the result."""
        axes = zip(pixel, self.stride, tap, self.dilation, strict=True)
        return [p * stride + t * dilation for p, stride, t, dilation in axes]


def first_tap(place: Expr, stride: int, dilation: int) -> Expr:
    """Of a transposed convolution, the first that reaches this place of its padded result. None
    does unless the place is a multiple of the factor that stride and dilation have in common."""
    common = math.gcd(stride, dilation)
    return place // common * pow(dilation // common, -1, stride // common) % (stride // common)


def convolution_of(op: ir.Operation, shapes: Shapes) -> Convolution:
    attributes, (first, second, *taps) = op.attributes, shapes.of(named(op).filters)
    groups, is_transposed = attributes["groups"].value, "output_padding" in attributes
    return Convolution(
        dtype=dtype_of(op.result.type.element_type),
        shape=shapes.of(op.result if op.name == "mlc.convolution" else named(op).gradient),
        groups=groups,
        outputs=second if is_transposed else first // groups,
        inputs=first // groups if is_transposed else second,
        taps=tuple(taps),
        stride=integers(attributes["stride"]),
        padding=integers(attributes["padding"]),
        dilation=integers(attributes["dilation"]),
        is_transposed=is_transposed,
        allows_tf32="tf32" in attributes,
    )
