"""Orders a kernel's anchors into passes over a row.

A reduction's stage is the number of reductions that must finish before it can start. Each stage is
one pass over the row, and a last pass stores the results. If the row fits in a tile, the passes
share their tiles, so memory is read once. Otherwise each is a loop that loads what it needs.
"""

from collections.abc import Iterable, Iterator

from torch_mlir import ir

from torch_mlc.analysis.accesses import carried_results, loop_index, output_axes, yielded
from torch_mlc.analysis.anchors import Anchor
from torch_mlc.analysis.kernel import FusedKernel, Store
from torch_mlc.analysis.reductions import Combiner, combiner_of, identity_of
from torch_mlc.analysis.shapes import output_operand
from torch_mlc.indexing import Expr, as_expr
from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.rewriting import body
from torch_mlc.tiling.elements import Elements
from torch_mlc.tiling.tile_builder import TileBuilder

_LONGEST_CHAIN = 16


class TileProgram:
    def __init__(self, kernel: FusedKernel, tiles: TileBuilder) -> None:
        self.kernel, self.tiles, self.elements = kernel, tiles, Elements(kernel, tiles)
        self.is_per_row = kernel.placement.is_per_row

    def build(self) -> None:
        stages: dict[Anchor, int] = {}
        for anchor in self.kernel.anchors.values():
            ready = (stages[source] + source.reduces for source in self._sources(anchor))
            stages[anchor] = max(ready, default=0)
        for stage in range(max(stages.values(), default=0) + 1):
            current = [anchor for anchor in stages if stages[anchor] == stage]
            self._compute(a for a in current if self.is_per_row(a) and not a.reduces)
            combiners = {anchor: combiner_of(anchor.value) for anchor in current if anchor.reduces}
            if unordered := {anchor: found for anchor, found in combiners.items() if found}:
                self._reduce(unordered)
            for anchor in (anchor for anchor in combiners if anchor not in unordered):
                self._reduce_in_order(anchor)
        if whole := [store for store in self.kernel.stores if not self.is_per_row(store.anchor)]:
            with self.tiles.column_loop([]), self.elements.scope():
                # Every load comes before any store, since a store may overwrite an input.
                self._compute(store.anchor for store in whole)
                self._store(whole)
        self._store([store for store in self.kernel.stores if store not in whole])

    def _sources(self, anchor: Anchor) -> list[Anchor]:
        anchors = self.kernel.anchors
        return [anchors[value] for value, _ in anchor.reads if value in anchors]

    def _compute(self, wanted: Iterable[Anchor]) -> None:
        needed, known = set(wanted), self.elements.anchors
        for anchor in reversed(self.kernel.anchors.values()):
            if anchor in needed and anchor not in known:
                needed.update(self._sources(anchor))
        for anchor in self.kernel.anchors.values():
            if anchor in needed and anchor not in known:
                known[anchor] = self.elements.compute(anchor.value, self.kernel.point(anchor))

    def _store(self, stores: list[Store]) -> None:
        for store in stores:
            tile, offset = self.elements.anchors[store.anchor], self.kernel.store_offset(store)
            with store.anchor.op.location:
                self.tiles.store(store.buffer, offset, tile, per_row=self.is_per_row(store.anchor))

    def _initial(self, anchor: Anchor, result: ir.Value) -> ir.Value:
        loops = loop_index(anchor.value, self.kernel.point(anchor))
        operand = anchor.op.operands[output_operand(ir.OpResult(result))]
        return self.elements.at(operand, tuple(loops[axis] for axis in output_axes(result)))

    def _reduce(self, combiners: dict[Anchor, Combiner]) -> None:
        tiles, names = self.tiles, [combiner.name for combiner in combiners.values()]
        types = [anchor.value.type.element_type for anchor in combiners]
        neutral = [tiles.constant(t, identity_of(n, t)) for n, t in zip(names, types, strict=True)]
        start = [tiles.broadcast(tile, tiles.tile) for tile in neutral]

        def contributions() -> Iterator[ir.Value]:
            self._compute(source for anchor in combiners for source in self._sources(anchor))
            for (anchor, combiner), other in zip(combiners.items(), neutral, strict=True):
                with anchor.op.location:
                    loops = loop_index(anchor.value, self.kernel.point(anchor))
                    (tile,) = self.elements.payload(anchor.op, [combiner.contribution], loops)
                    tile = tiles.where(tiles.inside((1, tiles.tile[1])), tile, other)
                yield tile

        def accumulate(nest: list[tuple[Expr, int]]) -> list[ir.Value]:
            with tiles.column_loop(list(start), *nest[0]) as partial, self.elements.scope():
                terms = accumulate(nest[1:]) if nest[1:] else list(contributions())
                partial[:] = map(tiles.apply, names, zip(partial, terms, strict=True))
            return partial

        # A cascade may run past the end of the row, and only a wider tile is masked.
        cascades = "arith.addf" in names and tiles.tile[1] > 1
        partial = accumulate(_cascade(tiles.steps) if cascades else [(tiles.steps, 1)])
        with next(iter(combiners)).op.location:
            totals = self._reduce_tiles(names, partial)
        for (anchor, combiner), total in zip(combiners.items(), totals, strict=True):
            operands = [self._initial(anchor, anchor.value), total]
            self.elements.anchors[anchor] = tiles.apply(combiner.name, operands)

    def _reduce_tiles(self, names: list[str], partial: list[ir.Value]) -> list[ir.Value]:
        """All the reductions of a stage are one op, so that they share a barrier."""
        rows, types = self.tiles.tile[0], [tile.type.element_type for tile in partial]
        starts = [
            builder.constant(ir.RankedTensorType.get([rows], type_), identity_of(name, type_))
            for name, type_ in zip(names, types, strict=True)
        ]
        attributes = {"dimensions": ir.DenseI64ArrayAttr.get([1])}
        results = [start.type for start in starts]
        op = builder.create("linalg.reduce", partial + starts, results, attributes, regions=1)
        block = builder.entry_block(op, types + types)
        with ir.InsertionPoint(block):
            pairs = zip(names, block.arguments, list(block.arguments)[len(names) :], strict=False)
            builder.create("linalg.yield", [builder.value(name, pair) for name, *pair in pairs])
        return [self.tiles.broadcast(result, (rows, 1)) for result in op.results]

    def _reduce_in_order(self, anchor: Anchor) -> None:
        tiles, op, results = self.tiles, anchor.op, carried_results(anchor.value)
        if tiles.tile[1] != 1:
            raise error_at(op, "this reduction must run in order, so needs a tile of one column")
        arguments = [body(op).arguments[output_operand(ir.OpResult(item))] for item in results]
        running = [tiles.broadcast(self._initial(anchor, item), tiles.tile) for item in results]
        with tiles.column_loop(running), self.elements.scope():
            self._compute(self._sources(anchor))
            loops = loop_index(anchor.value, self.kernel.point(anchor))
            so_far = dict(zip(arguments, running, strict=True))
            updated = self.elements.payload(op, [*map(yielded, results)], loops, (), so_far)
            running[:] = [tiles.broadcast(tile, tiles.tile) for tile in updated]
        self.elements.anchors[anchor] = running[0]


def _cascade(steps: Expr) -> list[tuple[Expr, int]]:
    """The trips and strides of nested loops that cover `steps`, outermost first. The error of a
    sum grows with the number of terms that are added in a chain, so each loop is short."""
    nest, stride = [], 1
    while steps.high > _LONGEST_CHAIN and (steps.constant is not None or not nest):
        # Steps past the end are masked off, so the length that leaves the fewest is best.
        lengths = range(_LONGEST_CHAIN, _LONGEST_CHAIN // 2 - 1, -1)
        length = min(lengths, key=lambda n: -(steps.constant or 0) % n)
        nest.append((as_expr(length), stride))
        steps, stride = steps.ceil_div(length), stride * length
    return [(steps, stride), *reversed(nest)]
