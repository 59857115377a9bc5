"""Casts to and from fp8 by the instructions that GPUs have from `sm_89` on."""

import math
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.instructions import E4M3, E5M2
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.patterns import apply_patterns
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.vector_dsl import Numbers
from torch_mlc.passes.nvvm.inline_ptx import inline_ptx
from torch_mlc.targets.description import Target

_NAMES = {each.element: each.name for each in (E4M3, E5M2)}
# Halfway from the largest number to the next, were there one. The tie goes down in e4m3 alone.
_E4M3_TIE, _E5M2_TIE = 464.0, 61440.0


@dataclass(frozen=True)
class Fp8CastsToNvvm(TargetPass):
    """Converts two elements at a time.

        arith.truncf to f8E4M3FN   ->   cvt.rn.satfinite.e4m3x2.f32
        arith.extf of f8E4M3FN     ->   cvt.rn.f16x2.e4m3x2

    The instruction can only saturate, so what overflows is then made NaN or infinite.
    """

    name = "mlc-fp8-casts-to-nvvm"

    def run_for(self, module: ir.Module, target: Target) -> None:
        for code in code_modules(module) if target.has_fp8_casts else ():
            apply_patterns(code, {"arith.truncf": _narrowed, "arith.extf": _widened})


def _name_of_pairs(value: ir.Value) -> str | None:
    type_ = value.type
    has_pairs = isinstance(type_, ir.VectorType) and type_.rank == 1 and type_.shape[0] % 2 == 0
    return _NAMES.get(str(type_.element_type)) if has_pairs else None


def _narrowed(op: ir.Operation) -> list[ir.Value] | None:
    if (name := _name_of_pairs(op.result)) is None:
        return None
    x = Numbers(builder.converted(op.operands[0], ir.F32Type.get()))
    if name == E4M3.name:
        x = x.replaced(abs(x).test(">", _E4M3_TIE), math.nan)
    text, count = f"cvt.rn.satfinite.{name}x2.f32 $0, $2, $1;", vectors.length_of(x.value)
    pairs = ([vectors.element_at(x.value, i) for i in (n, n + 1)] for n in range(0, count, 2))
    i16, i8 = builder.integer_type(16), builder.integer_type(8)
    halves = [inline_ptx(text, ["=h", "f", "f"], pair, [i16]).result for pair in pairs]
    type_ = vectors.vector_type(count, i8)
    codes = builder.value("vector.bitcast", [vectors.from_elements(halves)], type_)
    if name == E5M2.name:  # Infinity's code follows that of the largest number.
        overflows = builder.cast("arith.extui", abs(x).test(">=", _E5M2_TIE), i8)
        codes = builder.value("arith.addi", [codes, overflows])
    return [builder.cast("arith.bitcast", codes, op.result.type.element_type)]


def _widened(op: ir.Operation) -> list[ir.Value] | None:
    (x,) = op.operands
    if (name := _name_of_pairs(x)) is None:
        return None
    count, text = vectors.length_of(x), f"cvt.rn.f16x2.{name}x2 $0, $1;"
    codes = builder.cast("arith.bitcast", x, builder.integer_type(8))
    type_ = vectors.vector_type(count // 2, builder.integer_type(16))
    pairs, i32 = builder.value("vector.bitcast", [codes], type_), builder.integer_type(32)
    words = [
        inline_ptx(text, ["=r", "h"], [vectors.element_at(pairs, n)], [i32]).result
        for n in range(count // 2)
    ]
    type_ = vectors.vector_type(count, ir.F16Type.get())
    halves = builder.value("vector.bitcast", [vectors.from_elements(words)], type_)
    wide = builder.converted(halves, ir.F32Type.get())
    return [builder.converted(wide, op.result.type.element_type)]
