"""One thread's view of a tile program: its position, and the elements that it holds."""

import copy
import itertools
import math
from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.errors import CompileError
from torch_mlc.indexing import ZERO, Expr, Index, variable
from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.rewriting import producer
from torch_mlc.ir.schedule import WARP, Sizes, ThreadLayout
from torch_mlc.passes.distribution.indices import Indices
from torch_mlc.passes.distribution.vectors import vector_type


class Thread:
    """`values` maps the program's values to this thread's: a tile becomes a flat vector of the
    elements held, in row-major order. `exprs` gives the meaning of the program's `index` values.
    """

    def __init__(self, layout: ThreadLayout, thread_id: ir.Value | None) -> None:
        self.layout, self.indices, self._id = layout, Indices(), thread_id
        self.values: dict[ir.Value, ir.Value] = {}
        self.exprs: dict[ir.Value, Expr] = {}
        self.position, self.block = self._locate(), ZERO

    def _locate(self) -> Index:
        threads, strides = self.layout.threads, self.layout.strides
        if not self.layout.is_down_warps:
            return tuple(map(self._digit, threads, strides))
        down = strides[1]
        warp = self._digit(threads[0] // down, WARP)
        return warp * down + self._digit(down, 1), self._digit(threads[1], down)

    def _digit(self, count: int, stride: int) -> Expr:
        """Of the thread's number."""
        digit = variable(f"thread{stride}", count)
        if self._id is not None and count > 1:
            sizes = [builder.constant(self._id.type, n) for n in (stride, count)]
            coarse = builder.value("arith.divui", [self._id, sizes[0]])
            self.indices.define(digit, builder.value("arith.remui", [coarse, sizes[1]]))
        return digit

    def holder_of(self, tile: ir.Type) -> "Thread":
        """This thread as it stands in the tile's layout, which may not be the schedule's."""
        layout = ThreadLayout.of(tile)
        is_other = layout is not None and layout != self.layout and not layout.by_warps
        if layout and is_other and math.prod(layout.threads) == math.prod(self.layout.threads):
            return self.in_layout(layout)
        return self

    def renumbered(self, thread_id: ir.Value) -> "Thread":
        """This thread with another number, which counts from the next `in_layout` on."""
        thread = copy.copy(self)
        thread._id = thread_id
        return thread

    def in_layout(self, layout: ThreadLayout) -> "Thread":
        holder = copy.copy(self)
        holder.layout = layout
        holder.position = holder._locate()
        return holder

    def owner_guards(self, tile: ir.Type) -> list[Expr]:
        """Of the threads that hold the same element, only the first stores it."""
        pairs = zip(self.position, tile.shape, strict=False)
        return [place * -1 for place, size in pairs if size == 1 and place != 0]

    def held(self, tile: ir.Type) -> Sizes:
        if ThreadLayout.of(tile) != self.layout:
            raise CompileError(f"{tile} lacks the schedule's layout: run mlc-assign-layouts first")
        return self.layout.held(tuple(tile.shape))

    def local_type(self, type_: ir.Type) -> ir.Type:
        if not isinstance(type_, ir.RankedTensorType):
            return type_
        return vector_type(math.prod(self.held(type_)), type_.element_type)

    def elements(self, tile: ir.Type) -> list[Sizes]:
        """The local coordinates of the elements held, in their vector's order."""
        return list(itertools.product(*map(range, self.held(tile))))

    def source_positions(self, source: ir.Type, tile: ir.Type) -> list[int]:
        """For each element held of `tile`, where it lies in a `source` that is broadcast to it."""
        held = self.held(source)
        numbers = {element: number for number, element in enumerate(self.elements(source))}
        return [
            numbers[tuple(i % n for i, n in zip(element, held, strict=False))]
            for element in self.elements(tile)
        ]

    def coordinates(self, tile: ir.Type, element: Sizes) -> Index:
        return tuple(
            ZERO if size == 1 else self.layout.coordinate(axis, self.position[axis], element[axis])
            for axis, size in enumerate(tile.shape)
        )

    def apply(self, op: ir.Operation, name: str, coordinates: Sequence[Expr] = ()) -> Index:
        """The results of one of an op's maps, whose symbols are its last operands."""
        affine_map, operands = op.attributes[name].value, list(op.operands)
        symbols = [*map(self.expr, operands[len(operands) - affine_map.n_symbols :])]
        return apply_map(affine_map, coordinates, symbols)

    def expr(self, value: ir.Value) -> Expr:
        if value not in self.exprs:
            op = producer(value)
            holder = value.owner.owner.operation if op is None else op
            raise error_at(holder, "an index must come from sizes, 'mlc.block_id' or a loop")
        return self.exprs[value]
