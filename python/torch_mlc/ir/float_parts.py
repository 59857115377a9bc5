"""An f32 as three parts in bf16, whose products tensor cores take exactly.

    2^16 x = high + middle + low

Each part has 8 of the 24 bits. The factor makes room for the last bits of a subnormal. An `x`
that it takes out of range has a `high` that is not finite, and so is no sum that it is part of.
Its bits are then kept in the other two, for a slower path to compute those sums from.

The formulas take scalars or tiles.
"""

import math
from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.ir import builder

PARTS, SCALE = 3, 2.0**16
_TF32_DROPPED_BITS = 13


def product_count(parts: int) -> int:
    """Of the parts of two factors. The others are too small to change an f32."""
    return parts * (parts + 1) // 2


def split(x: ir.Value, count: int = PARTS) -> list[ir.Value]:
    """The largest parts. They do not keep the bits of an `x` that is out of range."""
    rest = builder.value("arith.mulf", [x, builder.constant(x.type, SCALE)])
    parts = [builder.cast("arith.truncf", rest, ir.BF16Type.get())]
    while len(parts) < count:
        rest = builder.value("arith.subf", [rest, _widened(parts[-1])])
        parts.append(builder.cast("arith.truncf", rest, ir.BF16Type.get()))
    return parts


def part_of(x: ir.Value, number: int) -> ir.Value:
    parts = split(x, number + 1)
    if not number:
        return parts[0]
    bits = _bits(x)
    if number == 1:
        bits = builder.value("arith.shrui", [bits, builder.constant(bits.type, 16)])
    half = builder.cast("arith.trunci", bits, builder.integer_type(16))
    chosen = builder.select(is_finite(_widened(parts[0])), _bits(parts[-1]), half)
    return builder.cast("arith.bitcast", chosen, ir.BF16Type.get())


def joined(parts: Sequence[ir.Value]) -> ir.Value:
    high, middle, low = map(_widened, parts)
    total = builder.value("arith.addf", [high, builder.value("arith.addf", [middle, low])])
    total = builder.value("arith.mulf", [total, builder.constant(total.type, 1 / SCALE)])
    i32 = builder.integer_type(32)
    upper, lower = (builder.cast("arith.extui", _bits(part), i32) for part in parts[1:])
    upper = builder.value("arith.shli", [upper, builder.constant(upper.type, 16)])
    kept = builder.cast(
        "arith.bitcast", builder.value("arith.ori", [upper, lower]), ir.F32Type.get()
    )
    return builder.select(is_finite(high), total, kept)


def rounded_to_tf32(x: ir.Value) -> ir.Value:
    """Ties go away from zero. A NaN's bits could carry into its sign, or be dropped."""
    bits, last = _bits(x), 1 << _TF32_DROPPED_BITS
    bits = builder.value("arith.addi", [bits, builder.constant(bits.type, last // 2)])
    bits = builder.value("arith.andi", [bits, builder.constant(bits.type, -last)])
    rounded = builder.cast("arith.bitcast", bits, ir.F32Type.get())
    return builder.select(
        builder.compare_floats("unordered", x, x), builder.constant(x.type, math.nan), rounded
    )


def is_finite(x: ir.Value) -> ir.Value:
    return builder.compare_floats(
        "<", builder.value("math.absf", [x]), builder.constant(x.type, math.inf)
    )


def _widened(half: ir.Value) -> ir.Value:
    return builder.cast("arith.extf", half, ir.F32Type.get())


def _bits(x: ir.Value) -> ir.Value:
    width = builder.element_type(x.type).width
    return builder.cast("arith.bitcast", x, builder.integer_type(width))
