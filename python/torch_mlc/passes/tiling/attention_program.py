"""The program of one block of attention: a loop over the keys, with FlashAttention's online
softmax.

Each step raises the rows' `row_max` to their largest logit so far, and scales the sums of the steps
before it down by as much. So no weight exceeds one, and no score outlives its step.
"""

import math

from torch_mlir import ir

from torch_mlc.analysis.accesses import factors_of
from torch_mlc.ir import builder
from torch_mlc.passes.tiling.epilogue import build_epilogue
from torch_mlc.passes.tiling.key_loop import KeyLoop


class AttentionProgram(KeyLoop):
    @property
    def _op(self) -> ir.Operation:
        return self.kernel.matmuls[0].op

    @property
    def _scale(self) -> float:
        return float(self._op.attributes["scale"].value)

    def build(self) -> None:
        tiles, op, columns, (first, stop) = (
            self.tiles,
            self._op,
            self.schedule.tile[1],
            self._steps(),
        )
        queries = self._score_operands()
        with op.location:
            state = [self._filled(columns, 0), self._filled(1, -math.inf), self._filled(1, 0)]
            with tiles.loop(state, stop, first) as step:
                sums, row_max, row_sum = state
                scores = self._scores(queries, self._score_operands(step), step)
                guards = self._parts.guards + scores.tiles.inside((1, self.schedule.tile[2]))
                hidden = tiles.constant(self._f32, -math.inf)
                logits = self._for_each_score(op.operands[0], scores)
                logits = scores.tiles.where(guards, logits, hidden)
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
                if (factors := factors_of(op)) is not None:
                    own = self._for_each_score(factors, scores)
                    weights = tiles.apply("arith.mulf", [weights, own])
                state[:] = (
                    self._add_weighted(weights, self._values(op, step), sums),
                    new_max,
                    row_sum,
                )
            results = {a: (self._result(a.value, *state), 0) for a in self.kernel.matmuls}
        build_epilogue(tiles, self.schedule, self._origin, self._batch, results)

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
        if number := ir.OpResult(result).result_number:
            scaled = tiles.apply("arith.mulf", [row_max, tiles.constant(self._f32, self._scale)])
            if number > 1:
                return (scaled, row_sum)[number - 2]
            log = tiles.apply("arith.addf", [scaled, tiles.apply("math.log", [row_sum])])
            return tiles.broadcast(log, sums.type.shape)
        inverse = tiles.apply("arith.divf", [tiles.constant(self._f32, 1), row_sum])
        if "safe" in self._op.attributes:
            inverse = self._replaced(row_sum, 0, inverse)
        return tiles.apply("arith.mulf", [sums, inverse])

    def _replaced(self, tested: ir.Value, number: float, other: ir.Value) -> ir.Value:
        """Zero where `tested` is that number, and `other` elsewhere."""
        is_equal = builder.equals(tested, self._filled(1, number))
        return self.tiles.apply("arith.select", [is_equal, self._filled(1, 0), other])
