"""The program of one block of a matmul: a loop of `mlc.dot`, and then the epilogue.

The operands and the epilogue are ordinary tiles, made by the same code as in any other kernel.
"""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.accesses import parts_of
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.indexing import ZERO, Expr, as_expr, bind
from torch_mlc.ir import builder
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.ir.float_parts import rounded_to_tf32
from torch_mlc.ir.instructions import TF32
from torch_mlc.ir.rewriting import produced_by
from torch_mlc.passes.scheduling.matmul_problem import MatmulProblem, Operand
from torch_mlc.passes.tiling.block_scales import BlockScales
from torch_mlc.passes.tiling.dot_operands import OperandTiles
from torch_mlc.passes.tiling.dots import summed_products
from torch_mlc.passes.tiling.epilogue import build_epilogue
from torch_mlc.passes.tiling.tile_builder import TileBuilder

_MAX_GROUPED_ROWS = 16


class MatmulProgram:
    def __init__(
        self,
        kernel: FusedKernel,
        problem: MatmulProblem,
        schedule: DotSchedule,
        arguments: Sequence[ir.Value],
    ) -> None:
        self.kernel, self.problem, self.schedule = kernel, problem, schedule
        batches, rows, columns, self._k = kernel.matmuls[0].space
        # The blocks of a cluster lie above each other, even where the last has no rows.
        down = rows.ceil_div(schedule.tile[0] * schedule.cluster) * schedule.cluster
        across = columns.ceil_div(schedule.tile[1])
        self.tiles = TileBuilder(kernel, arguments, batches * down * across)
        group = _grouped_rows(down, problem, schedule)
        batch, row, column = _tile_of(self.tiles.block, down, across, group)
        self._batch = bind([kernel.batch], [batch])
        self._origin = (row * schedule.tile[0], column * schedule.tile[1])

    def build(self) -> None:
        kernel, (rows, columns, k) = self.kernel, self.schedule.tile
        element = kernel.matmuls[0].value.type.element_type
        type_ = ir.RankedTensorType.get([rows, columns * len(kernel.matmuls)], element)
        steps, zeros = self._k.ceil_div(k), builder.constant(type_, 0)
        scales = BlockScales(self.tiles, (rows, columns), self._origin, self._batch)
        state = [zeros, *(scales.load(ZERO) if self.problem.has_scales else ())]
        with self.tiles.loop(state, steps) as step:
            lefts = [self._operand(part, 0, step * k) for part in parts_of(kernel.matmuls[0].lhs)]
            by_part = zip(*(parts_of(m.op.operands[1]) for m in kernel.matmuls), strict=True)
            rights = [[self._operand(part, 1, step * k) for part in own] for own in by_part]
            (sums, *own), promotes = state, self.problem.promotes
            with kernel.matmuls[0].op.location:
                total = summed_products(lefts, rights, zeros if promotes else sums)
                if own:  # They are loaded a step ahead, as a step is shorter than a trip to memory.
                    ahead = scales.load((step + 1) % steps * k)
                    state[:] = scales.scaled(total, own, sums), *ahead
                else:
                    state[0] = builder.value("arith.addf", [sums, total]) if promotes else total
        matmuls = {matmul: (state[0], n * columns) for n, matmul in enumerate(kernel.matmuls)}
        build_epilogue(self.tiles, self.schedule, self._origin, self._batch, matmuls)

    def _operand(self, value: ir.Value, side: int, start: Expr) -> ir.Value:
        kernel, tile = self.kernel, self.schedule.tile
        operand = Operand(value, (kernel.row, kernel.column)[side], kernel.k)
        loaded = OperandTiles(self.tiles, self._batch, self.problem.target).tile(
            operand,
            (tile[side], tile[2]),
            (self._origin[side], start),
            None if side else kernel.prologue,
        )
        # `wgmma` would cut off the bits that TF32 lacks. TMA can round them on the way.
        is_cut = self.problem.precision == TF32 and self.schedule.unit.is_asynchronous
        is_rounded = produced_by(loaded, "mlc.load_box") is not None or operand.is_rounded(kernel)
        return rounded_to_tf32(loaded) if is_cut and not is_rounded else loaded


def _grouped_rows(rows: Expr, problem: MatmulProblem, schedule: DotSchedule) -> Expr:
    """A divisor of the rows of tiles. A symbolic number has few, so the smaller operand is the one
    that is read again."""
    if rows.constant is None and problem.m < problem.n * problem.matmuls:
        return rows
    sizes = range(schedule.cluster, _MAX_GROUPED_ROWS + 1, schedule.cluster)
    return as_expr(max(size for size in sizes if rows.is_multiple_of(size)))


def _tile_of(block: Expr, rows: Expr, columns: Expr, group: Expr) -> tuple[Expr, Expr, Expr]:
    """Rasterization: a block's batch, row of tiles and column of tiles. Blocks run down a group of
    rows before they move across, so those that run together share both operands in the L2 cache:

        0 3 6 9
        1 4 7 10
        2 5 8 11
    """
    batch, rest = block // (rows * columns), block % (rows * columns)
    if group == rows and rows.constant is None:
        return batch, rest % rows, rest // rows
    return batch, rest // (group * columns) * group + rest % group, rest // group % columns
