"""Whatever follows a matmul in its kernel, one slice of the sums at a time."""

import itertools
from collections.abc import Mapping

from torch_mlir import ir

from torch_mlc.analysis.accesses import is_split
from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.indexing import Atom, Expr
from torch_mlc.ir import builder
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.passes.scheduling.matmul_problem import slice_shape
from torch_mlc.passes.tiling.exact_sums import exact_sums
from torch_mlc.passes.tiling.row_program import TileProgram
from torch_mlc.passes.tiling.tile_builder import TileBuilder, Window


def build_epilogue(
    tiles: TileBuilder,
    schedule: DotSchedule,
    origin: tuple[Expr, Expr],
    fixed: Mapping[Atom, Expr],
    sums: Mapping[Anchor, tuple[ir.Value, int]],
) -> None:
    """`sums` has for each matmul the tile that holds it, and its first column there."""
    kernel, shape, (rows, columns, _) = tiles.kernel, slice_shape(schedule), schedule.tile
    axes, limits = (kernel.row, kernel.column), (kernel.rows, kernel.columns)
    # Slices that lie above each other share what depends on the column alone, such as a bias.
    tiles.share_row_loads()
    for column, row in itertools.product(range(0, columns, shape[1]), range(0, rows, shape[0])):
        if row >= kernel.rows.high or column >= kernel.columns.high:
            continue
        corner = (origin[0] + row, origin[1] + column)
        program = TileProgram(kernel, tiles.over(Window(axes, limits, shape, corner, fixed)))
        for matmul, (whole, first) in sums.items():
            by_row = kernel.placement.is_per_row(matmul)
            type_ = ir.RankedTensorType.get(
                [shape[0], 1 if by_row else shape[1]], whole.type.element_type
            )
            place = {
                "row": builder.integer_attr(row),
                "column": builder.integer_attr(0 if by_row else first + column),
            }
            own = builder.value("mlc.slice", [whole], type_, **place)
            if is_split(matmul.op) and not matmul.is_attention:
                own = exact_sums(own, matmul.op, program.tiles.apart())
            program.elements.anchors[matmul] = own
        # Each tile of a row has that row's statistics, and the first stores them.
        stores = [s for s in kernel.stores if not (column and program.is_per_row(s.anchor))]
        program.store(stores, row_guards=(origin[1] * -1,))
