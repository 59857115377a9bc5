"""Casts to and from fp8, which LLVM holds as bytes and cannot convert."""

from dataclasses import dataclass
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import code_modules
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import nested_operations, replace
from torch_mlc.passes.distribution.vector_dsl import Numbers

_FRACTION, _BIAS, _NAN = 23, 127, 0x7F


class _Format(NamedTuple):
    """`overflow` is the code for a number that is too large: NaN, or else infinity."""

    fraction: int
    bias: int
    overflow: int


_FORMATS = {"f8E4M3FN": _Format(3, 7, _NAN), "f8E5M2": _Format(2, 15, 0x7C)}
_CASTS = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp")
_MOVES = ("arith.bitcast", "arith.constant", "arith.select")


@dataclass(frozen=True)
class ExpandFp8Casts(Pass):
    """Writes them as arithmetic on the bits, for a processor that has no instruction.

    arith.truncf %x : f32 to f8E5M2   ->   arith.bitcast (round, shift and clamp %x's bits)
    """

    name = "mlc-expand-fp8-casts"

    def run(self, module: ir.Module) -> None:
        for code in code_modules(module):
            for op in [*filter(_computes_with_fp8, nested_operations(code))]:
                if op.name not in _CASTS:
                    raise error_at(op, f"'{op.name}' cannot compute with fp8: convert it first")
                with ir.InsertionPoint(op), op.location:
                    result = _cast(op.name, op.operands[0], op.result.type.element_type)
                replace(op, [result])


def _computes_with_fp8(op: ir.Operation) -> bool:
    """LLVM would take its numbers for integers."""
    if not op.name.startswith(("arith.", "math.")) or op.name in _MOVES:
        return False
    types = (value.type for value in (*op.operands, *op.results))
    return any(str(getattr(each, "element_type", each)) in _FORMATS for each in types)


def _cast(name: str, x: ir.Value, element: ir.Type) -> ir.Value:
    """Through f32. MLIR joins an integer's conversion to that with a rounding after it."""
    f32 = ir.F32Type.get()
    if name == "arith.extf":
        return builder.converted(_decoded(x).value, element)
    wide = builder.converted(x, f32) if name == "arith.truncf" else builder.cast(name, x, f32)
    return _encoded(Numbers(wide), element)


def _encoded(x: Numbers, element: ir.Type) -> ir.Value:
    (fraction, bias, overflow), size = _FORMATS[str(element)], abs(x)
    dropped, bits = _FRACTION - fraction, size.bits
    rounded = bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)  # Ties go to even.
    normal = ((rounded >> dropped) - (_BIAS - bias << fraction)).apply("arith.minui", overflow)
    # In a float of this size, the last bit counts one of fp8's least subnormal.
    power = dropped + 1 - bias
    subnormal = (size + 2.0**power).bits - (power + _BIAS << _FRACTION)
    code = normal.replaced(size.test("<", 2.0 ** (1 - bias)), subnormal)
    code = Numbers(
        builder.select(x.test("==", x), code.value, builder.constant(code.value.type, _NAN))
    )
    byte = builder.cast(
        "arith.trunci", (code ^ ((x.bits >> 24) & 0x80)).value, builder.integer_type(8)
    )
    return builder.cast("arith.bitcast", byte, element)


def _decoded(x: ir.Value) -> Numbers:
    """Moved into an f16, whose subnormals line up with its own, it lacks only the bias."""
    fraction, bias, overflow = _FORMATS[str(x.type.element_type)]
    byte = builder.cast("arith.bitcast", x, builder.integer_type(8))
    code = Numbers(builder.cast("arith.extui", byte, builder.integer_type(16)))
    bits = ((code & 0x7F) << 10 - fraction) ^ ((code >> 7) << 15)
    half = builder.cast("arith.bitcast", bits.value, ir.F16Type.get())
    wide = Numbers(builder.converted(half, ir.F32Type.get())) * 2.0 ** (15 - bias)
    if overflow != _NAN:
        return wide
    is_nan = builder.compare("eq", (code & 0x7F).value, builder.constant(code.value.type, _NAN))
    return wide.replaced(is_nan, float("nan"))
