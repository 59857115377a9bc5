"""Recognises a `linalg.generic` that sums products: a matmul in any spelling, or a convolution."""

from typing import NamedTuple

from torch_mlir import ir

from mlc_dialects.dialect import SCALE_BLOCK
from torch_mlc.analysis.accesses import output_axes
from torch_mlc.analysis.reductions import combiner_of
from torch_mlc.analysis.shapes import Shapes, indexing_maps, reduced_axes
from torch_mlc.indexing import (
    Expr,
    Index,
    Shape,
    delinearize,
    dense_strides,
    identity_index,
    linearize,
    product,
)
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, constant_number, operations, produced_by

BATCH, M, N, K = range(4)


class Contraction(NamedTuple):
    """`kinds` says of each loop whether it is of the batch, the rows, the columns or K.
    A convolution's rows are its pixels, and its K is its taps and input channels."""

    loops: Shape
    kinds: tuple[int, ...]
    element: str
    """The type of both factors. Two of fp8 may differ, and this is the first."""
    is_approximate: bool
    sums_bytes: bool = False
    """Whether it sums the products of signed i8 in i32."""
    has_scales: bool = False

    @property
    def allows_tf32(self) -> bool:
        return self.is_approximate and self.element == "f32"

    @property
    def is_fp8(self) -> bool:
        return self.element.startswith("f8")

    @property
    def suits_tensor_cores(self) -> bool:
        return self.element in ("f16", "bf16", "f32") or self.is_fp8

    def sizes(self, kind: int) -> Shape:
        return tuple(n for n, own in zip(self.loops, self.kinds, strict=True) if own == kind)

    def extent(self, kind: int) -> Expr:
        return product(self.sizes(kind))

    def loop_index(self, point: Index) -> Index:
        """The position in every loop, given the flat batch, row, column and K."""
        parts = [iter(delinearize(place, self.sizes(kind))) for kind, place in enumerate(point)]
        return tuple(next(parts[kind]) for kind in self.kinds)

    def matmul_index(self, result: ir.Value, point: Index) -> Index:
        """The flat batch, row and column of an element of the result."""
        axes = output_axes(result)
        return tuple(
            linearize(
                tuple(point[axes.index(a)] for a, own in enumerate(self.kinds) if own == kind),
                dense_strides(self.sizes(kind)),
            )
            for kind in (BATCH, M, N)
        )


def contraction_of(op: ir.Operation, shapes: Shapes) -> Contraction | None:
    multiply = _product_in(op, inputs=2)
    return None if multiply is None else _contraction(op, multiply, shapes)


def scaled_contraction_of(op: ir.Operation, shapes: Shapes) -> Contraction | None:
    """Of fp8, whose third and fourth inputs scale the first and second, by block of K."""
    if (multiply := _product_in(op, inputs=4)) is None:
        return None
    factors, scales = (produced_by(each, "arith.mulf") for each in multiply.operands)
    if factors is None or scales is None or {*scales.operands} != {*list(body(op).arguments)[2:4]}:
        return None
    found = _contraction(op, factors, shapes)
    if found is None or not found.is_fp8 or str(scales.result.type) != "f32":
        return None
    point, inner = identity_index(found.loops), reduced_axes(op)[-1]
    for scale, other in zip(indexing_maps(op)[2:4], (N, M), strict=True):
        ignored = [inner, *(axis for axis, kind in enumerate(found.kinds) if kind == other)]
        if any(i.depends_on(point[axis]) for i in apply_map(scale, point) for axis in ignored):
            return None
    return found._replace(has_scales=True) if found.loops[inner] == SCALE_BLOCK else None


def _product_in(op: ir.Operation, inputs: int) -> ir.Operation | None:
    """The multiplication whose results a generic of so many tensors sums."""
    if op.name != "linalg.generic" or (len(op.operands), len(op.results)) != (inputs + 1, 1):
        return None
    combiner = combiner_of(op.result) if reduced_axes(op) else None
    if combiner is None or combiner.name not in ("arith.addf", "arith.addi"):
        return None
    if not all(isinstance(operand.type, ir.RankedTensorType) for operand in op.operands):
        return None
    return produced_by(combiner.contribution, "arith.mul" + combiner.name[-1])


def _contraction(op: ir.Operation, multiply: ir.Operation, shapes: Shapes) -> Contraction | None:
    widening = "arith.extf" if multiply.name == "arith.mulf" else "arith.extsi"
    factors = [produced_by(factor, widening) or factor for factor in multiply.operands]
    scalars = {f.operands[0] if isinstance(f, ir.Operation) else f for f in factors}
    if scalars != set(list(body(op).arguments)[:2]):
        return None
    left, right, *_, total = (str(operand.type.element_type) for operand in op.operands)
    is_alike = left == right or left[:2] == right[:2] == "f8"
    sums_bytes = (left, total) == ("i8", "i32")
    if not is_alike or not (sums_bytes or total in (left, "f32")):
        return None
    loops, reduced = shapes.loops(op), reduced_axes(op)
    point = identity_index(loops)
    first, second = (apply_map(each, point) for each in indexing_maps(op)[:2])

    def kind(axis: int) -> int:
        in_first, in_second = (any(i.depends_on(point[axis]) for i in x) for x in (first, second))
        return K if axis in reduced else M if not in_second else (N, BATCH)[in_first]

    is_approximate = left.startswith("f") and "afn" in str(multiply.attributes["fastmath"])
    kinds = tuple(map(kind, range(len(loops))))
    return Contraction(loops, kinds, left, is_approximate, sums_bytes)


def is_zero(value: ir.Value) -> bool:
    """A splat, a view of one, or what `linalg.fill` has become."""
    while (view := produced_by(value, "mlc.view")) is not None:
        value = named(view).source
    if (fill := produced_by(value, "linalg.generic")) is not None:
        value = operations(body(fill))[-1].operands[ir.OpResult(value).result_number]
        if isinstance(value, ir.BlockArgument) and value.owner == body(fill):
            value = fill.operands[value.arg_number]
    return constant_number(value) == 0
