"""What a step's sums are multiplied by, in a matmul of fp8 with scales for each block of K."""

from collections.abc import Mapping, Sequence

from torch_mlir import ir

from mlc_dialects.dialect import SCALE_BLOCK
from torch_mlc.analysis.accesses import scales_of
from torch_mlc.indexing import Atom, Expr, as_expr, variable
from torch_mlc.ir.schedule import Sizes
from torch_mlc.passes.tiling.elements import Elements
from torch_mlc.passes.tiling.tile_builder import TileBuilder, Window


class BlockScales:
    """The sums of a kernel's matmuls lie side by side, and `place` runs along them all."""

    def __init__(
        self, tiles: TileBuilder, tile: Sizes, origin: tuple[Expr, Expr], batch: Mapping[Atom, Expr]
    ) -> None:
        self._kernel = kernel = tiles.kernel
        (rows, self._columns), width = tile, tile[1] * len(kernel.matmuls)
        self._place = variable("place", width)
        self._column = origin[1] + self._place % self._columns
        axes, limits = (kernel.row, self._place), (kernel.rows, as_expr(width))
        self._tiles = tiles.over(
            Window(axes, limits, (rows, width), (origin[0], as_expr(0)), batch)
        )

    def load(self, k: Expr) -> list[ir.Value]:
        """Those of the left operand, and then of each right one."""
        kernel, block = self._kernel, k // SCALE_BLOCK
        elements, pairs = Elements(kernel, self._tiles), [scales_of(m.op) for m in kernel.matmuls]
        inside = kernel.columns - 1 - self._column
        guards = () if inside.is_nonnegative() else (inside,)
        return [
            elements.at(pairs[0][0], (kernel.batch, kernel.row, block)),
            *(elements.at(own, (kernel.batch, self._column, block), guards) for _, own in pairs),
        ]

    def scaled(self, total: ir.Value, scales: Sequence[ir.Value], sums: ir.Value) -> ir.Value:
        """`sums + total * scales`."""
        tiles, (left, right, *others) = self._tiles, scales
        for number, own in enumerate(others, 1):
            right = tiles.where((self._place - number * self._columns,), own, right)
        return tiles.apply("math.fma", [total, tiles.apply("arith.mulf", [left, right]), sums])
