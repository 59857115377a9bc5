"""The slow path of a split matmul, for sums that tensor cores cannot give.

A sum is not finite if a factor is not, or if its scaled terms overflow. A thread that has one
computes all of its sums again in f32, straight from memory. For any other, the loop has no trips.
"""

from torch_mlir import ir

from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.indexing import ZERO, Expr
from torch_mlc.ir import builder, float_parts
from torch_mlc.passes.tiling.elements import Elements
from torch_mlc.passes.tiling.tile_builder import TileBuilder

# Stretches are summed apart, since a long chain of additions loses accuracy.
_STRETCH = 128


def exact_sums(sums: ir.Value, matmul: ir.Operation, tiles: TileBuilder) -> ir.Value:
    """`sums` are those of the parts' products, over the window of `tiles`."""
    kernel, shape, f32 = tiles.kernel, sums.type.shape, sums.type.element_type
    stretches, zero = kernel.matmuls[0].space[3].ceil_div(_STRETCH), tiles.constant(f32, 0)
    totals, (lhs, rhs) = [unscaled(sums, tiles)], matmul.operands
    is_needed = has_nonfinite(sums, tiles)
    with tiles.loop(totals, is_needed * stretches) as stretch:
        chain = [tiles.broadcast(zero, shape)]
        with tiles.loop(chain, ZERO + _STRETCH) as step:
            k = stretch * _STRETCH + step
            left, right = (
                _factor(kernel, lhs, kernel.row, k, tiles),
                _factor(kernel, rhs, kernel.column, k, tiles),
            )
            chain[0] = tiles.apply("math.fma", [left, right, chain[0]])
        totals[0] = builder.value(
            "arith.addf", [tiles.where((stretch - 1,), totals[0], zero), *chain]
        )
    return totals[0]


def unscaled(sums: ir.Value, tiles: TileBuilder) -> ir.Value:
    """Given those of the parts' products."""
    factor = tiles.constant(sums.type.element_type, float_parts.SCALE**-2)
    return tiles.apply("arith.mulf", [sums, factor])


def has_nonfinite(sums: ir.Value, tiles: TileBuilder) -> Expr:
    """One for a thread that holds such a sum, and zero for any other."""
    choice = [float_parts.is_finite(sums), tiles.index(ZERO), tiles.index(ZERO + 1)]
    return tiles.thread_max(tiles.apply("arith.select", choice), 1)


def _factor(
    kernel: FusedKernel, operand: ir.Value, line: Expr, k: Expr, tiles: TileBuilder
) -> ir.Value:
    guards = (kernel.matmuls[0].space[3] - 1 - k,)
    factor = Elements(kernel, tiles).at(operand, (kernel.batch, line, k), guards)
    return tiles.where(guards, factor, tiles.constant(factor.type.element_type, 0))
