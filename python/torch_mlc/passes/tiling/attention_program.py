"""The program of one block of attention: a loop over the keys, with FlashAttention's online
softmax.

Each step raises the rows' `row_max` to their largest logit so far, and scales the sums of the steps
before it down by as much. So no weight exceeds one, and no score outlives its step.
"""

import math
from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.accesses import SPAN_ROWS
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.indexing import ZERO, Expr, Index, bind, variable
from torch_mlc.ir import builder
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.ir.operands import named
from torch_mlc.passes.scheduling.attention_problem import AttentionProblem, attention_parts
from torch_mlc.passes.tiling.dot_operands import OperandTiles
from torch_mlc.passes.tiling.elements import Elements
from torch_mlc.passes.tiling.epilogue import build_epilogue
from torch_mlc.passes.tiling.tile_builder import Guards, TileBuilder, Window


class AttentionProgram:
    def __init__(
        self,
        kernel: FusedKernel,
        problem: AttentionProblem,
        schedule: DotSchedule,
        arguments: Sequence[ir.Value],
    ) -> None:
        self.kernel, self.problem, self.schedule = kernel, problem, schedule
        batches, rows, columns, self._keys = kernel.matmuls[0].space
        down, across = rows.ceil_div(schedule.tile[0]), columns.ceil_div(schedule.tile[1])
        self.tiles = TileBuilder(kernel, arguments, batches * down * across)
        self._parts, self._f32 = attention_parts(kernel), ir.F32Type.get()
        self._scale = self._parts.op.attributes["scale"].value
        batch, row, column = self._tile(down, across)
        self._batch = bind([kernel.batch], [batch])
        self._origin = (row * schedule.tile[0], column * schedule.tile[1])
        axes, limits = (kernel.row, kernel.column), (kernel.rows, kernel.columns)
        self.tiles = self.tiles.over(Window(axes, limits, schedule.tile[:2], self._origin))
        self._operands = OperandTiles(self.tiles, self._batch, problem.target)

    def build(self) -> None:
        tiles, parts, (rows, columns, keys) = self.tiles, self._parts, self.schedule.tile
        head, (first, stop) = self.problem.padded_head(self.schedule), self._steps()
        queries = self._operands.tile(parts.queries, (rows, head), (self._origin[0], ZERO))
        with parts.op.location:
            state = [self._filled(columns, 0), self._filled(1, -math.inf), self._filled(1, 0)]
            with tiles.loop(state, stop, first) as step:
                sums, row_max, row_sum = state
                key_tile = self._operands.tile(parts.keys, (keys, head), (step * keys, ZERO))
                logits = self._logits(_dot(queries, key_tile, self._filled(keys, 0)), step * keys)
                (largest,) = tiles.reduce(["arith.maximumf"], [logits])
                new_max = tiles.apply("arith.maximumf", [row_max, largest])
                # A row that has seen only -inf would otherwise get NaN.
                shift = self._replaced(new_max, -math.inf, new_max)
                weights, decay = self._power(logits, shift), self._power(row_max, shift)
                (added,) = tiles.reduce(["arith.addf"], [weights])
                row_sum = tiles.apply(
                    "arith.addf", [tiles.apply("arith.mulf", [row_sum, decay]), added]
                )
                sums = tiles.apply("arith.mulf", [sums, decay])
                origin = (self._origin[1], step * keys)
                values = self._operands.tile(parts.values, (columns, keys), origin)
                if (element := values.type.element_type) != self._f32:
                    weights = tiles.apply("arith.truncf", [weights], element)
                state[:] = _dot(weights, values, sums), new_max, row_sum
            results = {a: (self._result(a.value, *state), 0) for a in self.kernel.matmuls}
        build_epilogue(tiles, self.schedule, self._origin, self._batch, results)

    def _tile(self, rows: Expr, columns: Expr) -> tuple[Expr, Expr, Expr]:
        """A block's batch, row of tiles and column of tiles. Where rows differ in their work, they
        come from both ends in turn, so that each two neighbours have about the same:

            7 0 6 1 5 2 4 3
        """
        block = self.tiles.block
        batch, column, row = block // (rows * columns), block // rows % columns, block % rows
        if self.problem.skips and rows.high > 2:
            mirrored = row // 2 - (1 - row % 2) * rows
            row = self.tiles.greatest(mirrored, -1 - mirrored)
        return batch, row, column

    def _steps(self) -> tuple[Expr, Expr]:
        """The first step in which any of the block's rows sees a key, and one past the last."""
        key, keys = self.kernel.k, self.schedule.tile[2]
        steps, line = self._keys.ceil_div(keys), variable("line", self.schedule.tile[0])
        here = self._batch | bind([self.kernel.row], [self._origin[0] + line])
        starts: list[Expr] = []
        stops = [steps]
        for guard in self._parts.guards:
            slope = guard.terms.get(next(iter(key.terms)), 0)
            rest = (guard - key * slope).substitute(here)
            if slope and not rest.depends_on(key):
                varying = Expr(
                    {m: f for m, f in rest.terms.items() if Expr({m: 1}).depends_on(line)}
                )
                most = rest - varying + varying.high
                if slope > 0:
                    starts.append((most * -1).ceil_div(slope) // keys)
                else:
                    stops.append(most // -slope // keys + 1)
        # Under an edited schedule, a tile may have the rows of several spans.
        if self._parts.span and SPAN_ROWS % self.schedule.tile[0] == 0:
            corner = self._batch | bind([self.kernel.row], [self._origin[0]])
            start, stop = (
                self.tiles.load_index(buffer, offset.substitute(corner), self._keys.high)
                for buffer, offset in self._parts.span
            )
            starts.append(start // keys)
            stops.append(stop.ceil_div(keys))
        # A block takes at least one step, even if all its keys are hidden.
        tiles = self.tiles
        first = tiles.least(tiles.greatest(*starts), steps - 1)
        return first, tiles.greatest(first + 1, tiles.least(*map(tiles.greatest, stops)))

    def _logits(self, scores: ir.Value, start: Expr) -> ir.Value:
        kernel, (rows, _, keys) = self.kernel, self.schedule.tile
        axes, limits = (kernel.row, kernel.k), (kernel.rows, self._keys)
        window = Window(axes, limits, (rows, keys), (self._origin[0], start), self._batch)
        tiles = self.tiles.over(window)
        elements = _Logits(kernel, tiles, self._parts.scores, scores)
        logits = elements.at(named(self._parts.op).logits, (kernel.batch, *axes))
        guards = self._parts.guards + tiles.inside((1, keys))
        hidden = tiles.constant(self._f32, -math.inf)
        return tiles.broadcast(tiles.where(guards, logits, hidden), (rows, keys))

    def _power(self, logits: ir.Value, shift: ir.Value) -> ir.Value:
        """The difference is taken first. One multiply-add would overflow for huge logits."""
        tiles, is_half = self.tiles, self.problem.itemsize == 2
        factor = tiles.constant(self._f32, self._scale * (math.log2(math.e) if is_half else 1))
        exponent = tiles.apply("arith.mulf", [tiles.apply("arith.subf", [logits, shift]), factor])
        if is_half:
            approximate = ir.Attribute.parse("#arith.fastmath<afn>")
            return tiles.apply("math.exp2", [exponent], fastmath=approximate)
        return tiles.apply("math.exp", [exponent])

    def _result(
        self, result: ir.Value, sums: ir.Value, row_max: ir.Value, row_sum: ir.Value
    ) -> ir.Value:
        tiles = self.tiles
        if ir.OpResult(result).result_number:
            scaled = tiles.apply("arith.mulf", [row_max, tiles.constant(self._f32, self._scale)])
            log = tiles.apply("arith.addf", [scaled, tiles.apply("math.log", [row_sum])])
            return tiles.broadcast(log, sums.type.shape)
        inverse = tiles.apply("arith.divf", [tiles.constant(self._f32, 1), row_sum])
        if "safe" in self._parts.op.attributes:
            inverse = self._replaced(row_sum, 0, inverse)
        return tiles.apply("arith.mulf", [sums, inverse])

    def _replaced(self, tested: ir.Value, number: float, other: ir.Value) -> ir.Value:
        """Zero where `tested` is that number, and `other` elsewhere."""
        is_equal = builder.equals(tested, self._filled(1, number))
        return self.tiles.apply("arith.select", [is_equal, self._filled(1, 0), other])

    def _filled(self, columns: int, number: float) -> ir.Value:
        type_ = ir.RankedTensorType.get([self.schedule.tile[0], columns], self._f32)
        return builder.constant(type_, number)


class _Logits(Elements):
    def __init__(
        self, kernel: FusedKernel, tiles: TileBuilder, scores: ir.Value, tile: ir.Value
    ) -> None:
        super().__init__(kernel, tiles)
        self._scores, self._tile = scores, tile

    def compute(self, value: ir.Value, index: Index, guards: Guards = ()) -> ir.Value:
        return self._tile if value == self._scores else super().compute(value, index, guards)


def _dot(left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    return builder.segmented("mlc.dot", [[left], [right], [sums]], [sums.type]).result
