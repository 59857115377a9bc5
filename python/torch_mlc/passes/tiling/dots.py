"""The `mlc.dot`s that multiply two operands, each of which may be split into parts."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.ir import builder


def summed_products(
    lefts: Sequence[ir.Value],
    rights: Sequence[Sequence[ir.Value]],
    sums: ir.Value,
    **flags: ir.Attribute,
) -> ir.Value:
    """Parts are given largest first. The products too small to change an f32 are left out, and the
    others come smallest first. A right part has a tile for each of the kernel's matmuls."""
    for order in reversed(range(len(lefts))):
        for left in range(order + 1):
            groups = [[lefts[left]], rights[order - left], [sums]]
            sums = builder.segmented("mlc.dot", groups, [sums.type], flags).result
    return sums
