"""What attention and its gradients share: a block has some rows, and loops over the keys."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.analysis.accesses import SPAN_ROWS
from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.indexing import ZERO, Expr, bind, variable
from torch_mlc.ir import builder, float_parts
from torch_mlc.ir.dot_schedule import DotSchedule
from torch_mlc.passes.scheduling.attention_problem import AttentionProblem, attention_parts
from torch_mlc.passes.tiling.dot_operands import OperandTiles
from torch_mlc.passes.tiling.dots import summed_products
from torch_mlc.passes.tiling.exact_keys import ExactKeys
from torch_mlc.passes.tiling.exact_sums import unscaled
from torch_mlc.passes.tiling.step_elements import StepElements
from torch_mlc.passes.tiling.tile_builder import TileBuilder, Window

Tiles = dict[ir.Value, list[ir.Value]]
"""For each `mlc.scores`, a tile of each part of an operand."""


class KeyLoop:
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
        batch, row, column = self._tile(down, across)
        self._batch = bind([kernel.batch], [batch])
        self._origin = (row * schedule.tile[0], column * schedule.tile[1])
        axes, limits = (kernel.row, kernel.column), (kernel.rows, kernel.columns)
        self.tiles = self.tiles.over(Window(axes, limits, schedule.tile[:2], self._origin))
        self._operands = OperandTiles(self.tiles, self._batch, problem.target)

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

    def _score_operands(self, step: Expr | None = None) -> Tiles:
        """The queries, or the keys of a step."""
        (rows, _, keys), found = self.schedule.tile, {}
        lines, start = (rows, self._origin[0]) if step is None else (keys, step * keys)
        for scores, pair in self._parts.scores.items():
            shape = lines, self.problem.padded(pair.head, self.schedule)
            parts = pair[step is not None].parts
            found[scores] = [self._operands.tile(part, shape, (start, ZERO)) for part in parts]
        return found

    def _scores(self, queries: Tiles, keys: Tiles, step: Expr) -> StepElements:
        count = self.schedule.tile[2]
        scores = {n: _product(queries[n], keys[n], self._filled(count, 0)) for n in queries}
        tiles = self._over_keys(step * count, count)
        if self.problem.parts == 1:
            return StepElements(self.kernel, tiles, scores)
        exact = {n: unscaled(own, tiles) for n, own in scores.items()}
        return StepElements(self.kernel, tiles, exact, are_split=True)

    def _over_keys(self, first: Expr, count: int) -> TileBuilder:
        kernel, shape = self.kernel, (self.schedule.tile[0], count)
        axes, limits = (kernel.row, kernel.k), (kernel.rows, self._keys)
        return self.tiles.over(Window(axes, limits, shape, (self._origin[0], first), self._batch))

    def _exact_keys(self, first: Expr, stop: Expr) -> ExactKeys:
        bounds, tile = (first, stop), self.schedule.tile
        return ExactKeys(self.tiles, self._parts, self._over_keys, self._batch, tile[2], bounds)

    def _values(self, op: ir.Operation, step: Expr) -> list[ir.Value]:
        _, columns, keys = self.schedule.tile
        origin, parts = (self._origin[1], step * keys), self._parts.values[op].parts
        return [self._operands.tile(part, (columns, keys), origin) for part in parts]

    def _add_weighted(
        self, weights: ir.Value, values: list[ir.Value], sums: ir.Value, **flags: ir.Attribute
    ) -> ir.Value:
        if self.problem.parts > 1:
            zeros = builder.constant(sums.type, 0)
            own = _product(float_parts.split(weights), values, zeros, **flags)
            return builder.value("arith.addf", [sums, own])
        if (element := values[0].type.element_type) != self._f32:
            weights = self.tiles.apply("arith.truncf", [weights], element)
        if self.problem.defers(self.schedule):
            flags["stage"] = builder.integer_attr(1)
        return _product([weights], values, sums, **flags)

    def _filled(self, columns: int, number: float) -> ir.Value:
        type_ = ir.RankedTensorType.get([self.schedule.tile[0], columns], self._f32)
        return builder.constant(type_, number)


def _product(
    lefts: Sequence[ir.Value], rights: Sequence[ir.Value], sums: ir.Value, **flags: ir.Attribute
) -> ir.Value:
    return summed_products(lefts, [[part] for part in rights], sums, **flags)
