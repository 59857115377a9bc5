"""The slow path of split attention and its gradients, for sums that tensor cores cannot give.

As in a split matmul, a thread that has a sum that is not finite computes all of its own again in
f32, straight from memory. It takes one key at a time, and needs no other thread.
"""

from collections.abc import Callable, Mapping, Sequence

from torch_mlir import ir

from torch_mlc.indexing import Atom, Expr, as_expr
from torch_mlc.ir import builder
from torch_mlc.passes.scheduling.attention_problem import AttentionParts, ScoreOperands
from torch_mlc.passes.tiling.elements import Elements
from torch_mlc.passes.tiling.step_elements import StepElements
from torch_mlc.passes.tiling.tile_builder import TileBuilder

Terms = Callable[[StepElements, Mapping[ir.Operation, ir.Value]], Sequence[ir.Value]]
"""Given one key's scores, and its row of each op's values."""


class ExactKeys:
    """`steps` are the first and one past the last that the block took, each of so many `keys`.
    `over_keys` gives a window from a key on, of a number of keys."""

    def __init__(
        self,
        tiles: TileBuilder,
        parts: AttentionParts,
        over_keys: Callable[[Expr, int], TileBuilder],
        batch: Mapping[Atom, Expr],
        keys: int,
        steps: tuple[Expr, Expr],
    ) -> None:
        self._tiles, self._parts, self._over_keys = tiles, parts, over_keys
        self._kernel, self._keys, self._steps = tiles.kernel, keys, steps
        self._batch = self._kernel.batch.substitute(batch)

    def combined(self, name: str, identities: Sequence[ir.Value], terms: Terms) -> list[ir.Value]:
        """The terms of all the keys, by the op `name`. Those of a step are combined apart, since a
        long chain of additions loses accuracy."""
        tiles, totals, (first, stop) = self._tiles, [*identities], self._steps
        with tiles.loop(totals, stop, first) as step:
            chains, start = [*identities], step * self._keys
            left = tiles.greatest(self._kernel.matmuls[0].space[3] - start)
            with tiles.loop(chains, tiles.least(as_expr(self._keys), left)) as place:
                own = terms(self._scores(start + place), self._values(start + place))
                chains[:] = (tiles.apply(name, pair) for pair in zip(chains, own, strict=True))
            totals[:] = (builder.value(name, pair) for pair in zip(totals, chains, strict=True))
        return totals

    def _scores(self, key: Expr) -> StepElements:
        tiles = self._over_keys(key, 1)
        scores = {value: self._score(pair, tiles) for value, pair in self._parts.scores.items()}
        return StepElements(self._kernel, tiles, scores)

    def _score(self, pair: ScoreOperands, tiles: TileBuilder) -> ir.Value:
        total = [tiles.broadcast(tiles.constant(ir.F32Type.get(), 0), tiles.tile)]
        with tiles.loop(total, as_expr(pair.head)) as feature:
            elements, batch = Elements(self._kernel, tiles), self._kernel.batch
            factors = [elements.at(each.value, (batch, each.line, feature)) for each in pair]
            total[0] = tiles.apply("math.fma", [*factors, total[0]])
        return total[0]

    def _values(self, key: Expr) -> dict[ir.Operation, ir.Value]:
        elements, place = (
            Elements(self._kernel, self._tiles),
            (self._batch, self._kernel.column, key),
        )
        return {op: elements.at(own.value, place) for op, own in self._parts.values.items()}
