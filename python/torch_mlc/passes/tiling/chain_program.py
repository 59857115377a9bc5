"""The program of one block of chained matmuls, such as attention's gradients.

For the gradients of the keys and the values, a block's rows are keys and it loops over the queries.
So each block owns its sums, no addition is atomic, and results repeat bit for bit. The price is
that the queries' gradient computes the scores once more.
"""

from torch_mlir import ir

from torch_mlc.passes.tiling.epilogue import build_epilogue
from torch_mlc.passes.tiling.key_loop import KeyLoop


class ChainProgram(KeyLoop):
    def build(self) -> None:
        kernel, parts, (first, stop) = self.kernel, self._parts, self._steps()
        queries = self._score_operands()
        with kernel.matmuls[0].op.location:
            sums = [self._filled(self.schedule.tile[1], 0) for _ in parts.values]
            with self.tiles.loop(sums, stop, first) as step:
                keys = self._score_operands(step)
                scores = self._scores(queries, keys, step)
                for number, (op, values) in enumerate(parts.values.items()):
                    weights, same = (
                        self._left_operand(op, scores, 0),
                        parts.keys_like(values, kernel),
                    )
                    if same is not None and self.problem.reuses_keys(self.schedule):
                        operand, flags = keys[same], {"transposed": ir.UnitAttr.get()}
                    else:
                        operand, flags = self._values(op, step), {}
                    sums[number] = self._add_weighted(weights, operand, sums[number], **flags)
        totals = dict(zip(parts.values, sums, strict=True))
        results = {matmul: (totals[matmul.op], 0) for matmul in kernel.matmuls}
        build_epilogue(self.tiles, self.schedule, self._origin, self._batch, results)
