"""Vectors with Python's operators, so that a formula reads as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder


@dataclass(frozen=True)
class Numbers:
    """A vector of f32, or of the i32 that are their bits."""

    value: ir.Value

    def __add__(self, other: Operand) -> Numbers:
        return self.apply(self._typed("arith.add"), other)

    def __sub__(self, other: Operand) -> Numbers:
        return self.apply(self._typed("arith.sub"), other)

    def __mul__(self, other: Operand) -> Numbers:
        return self.apply("arith.mulf", other)

    def __truediv__(self, other: Operand) -> Numbers:
        return self.apply("arith.divf", other)

    def __abs__(self) -> Numbers:
        return self.apply("math.absf")

    def __and__(self, other: Operand) -> Numbers:
        return self.apply("arith.andi", other)

    def __xor__(self, other: Operand) -> Numbers:
        return self.apply("arith.xori", other)

    def __lshift__(self, count: int) -> Numbers:
        return self.apply("arith.shli", count)

    def __rshift__(self, count: int) -> Numbers:
        return self.apply("arith.shrsi", count)

    def apply(self, name: str, *others: Operand) -> Numbers:
        return Numbers(builder.value(name, [self.value, *map(self._operand, others)]))

    def fma(self, factor: Operand, term: Operand) -> Numbers:
        return self.apply("math.fma", factor, term)

    def polynomial(self, coefficients: Sequence[float]) -> Numbers:
        """The lowest power comes first."""
        *rest, highest = coefficients
        total = Numbers(self._operand(highest))
        for coefficient in reversed(rest):
            total = total.fma(self, coefficient)
        return total

    def test(self, relation: str, other: Operand) -> ir.Value:
        """False for a NaN."""
        return builder.compare_floats(relation, self.value, self._operand(other))

    def replaced(self, where: ir.Value, other: Operand) -> Numbers:
        return Numbers(builder.select(where, self._operand(other), self.value))

    def at_least(self, bound: float) -> Numbers:
        """One instruction, which keeps a NaN."""
        return self.replaced(self.test("<", bound), bound)

    def at_most(self, bound: float) -> Numbers:
        return self.replaced(self.test(">", bound), bound)

    @property
    def bits(self) -> Numbers:
        return Numbers(builder.cast("arith.bitcast", self.value, builder.integer_type(32)))

    @property
    def floats(self) -> Numbers:
        """Those that have these bits."""
        return Numbers(builder.cast("arith.bitcast", self.value, ir.F32Type.get()))

    def scaled(self, exponent: Numbers) -> Numbers:
        """Times a power of two. MLIR's own op for this intrinsic takes no vectors."""
        attributes = {
            "intrin": ir.StringAttr.get("llvm.ldexp"),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        }
        groups = [[self.value, exponent.value], []]
        call = builder.segmented("llvm.call_intrinsic", groups, [self.value.type], attributes)
        return Numbers(call.result)

    def converted(self) -> Numbers:
        return Numbers(builder.cast("arith.sitofp", self.value, ir.F32Type.get()))

    def _operand(self, other: Operand) -> ir.Value:
        return (
            other.value if isinstance(other, Numbers) else builder.constant(self.value.type, other)
        )

    def _typed(self, name: str) -> str:
        return name + ("f" if isinstance(self.value.type.element_type, ir.FloatType) else "i")


Operand = Numbers | float
