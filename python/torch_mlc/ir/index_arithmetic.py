"""Index expressions as integer arithmetic, on scalars, vectors or tiles."""

from torch_mlir import ir

from torch_mlc.indexing import FloorDiv, Mod
from torch_mlc.ir import builder


def divide(atom: FloorDiv | Mod, dividend: ir.Value, divisor: ir.Value) -> ir.Value:
    """The value of `atom`, given its operands. Unsigned division is cheaper, where it is right."""
    if atom.dividend.low >= 0:
        name = "arith.divui" if isinstance(atom, FloorDiv) else "arith.remui"
        return builder.value(name, [dividend, divisor])
    quotient = builder.value("arith.floordivsi", [dividend, divisor])
    if isinstance(atom, FloorDiv):
        return quotient
    return builder.value("arith.subi", [dividend, builder.value("arith.muli", [quotient, divisor])])
