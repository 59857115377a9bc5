"""On a CPU, keeps on the stack what one pass over a row computes and a later one needs."""

from torch_mlir import ir

from torch_mlc.analysis.kernel.anchors import Anchor
from torch_mlc.analysis.kernel.recomputation import is_function
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes, stored_element
from torch_mlc.ir.casts import cancellable
from torch_mlc.ir.rewriting import produced_by, producer
from torch_mlc.passes.tiling.tile_builder import TileBuilder

STACK_BYTES = 512 << 10
"""What a kernel may take of its thread's stack. That also stays in the core's cache."""


class KeptRows:
    def __init__(self, tiles: TileBuilder, room: int) -> None:
        self._tiles, self._room = tiles, room if tiles.tile[0] == 1 else 0
        self._start = ir.InsertionPoint.current.block
        self.rows: dict[Anchor, tuple[ir.Value, ir.Type, ir.Type]] = {}

    def offer(self, anchor: Anchor, tile: ir.Value) -> None:
        """Keeps it if it took a function such as `exp`, which is more expensive than a store and a
        load. A rounding that may cancel comes after the load, so that all passes see one value."""
        wanted, rounding = tile.type, produced_by(tile, "arith.truncf")
        if rounding is not None and cancellable() in rounding.attributes.values():
            tile = rounding.operands[0]
        length, element = self._tiles.kernel.columns.high, stored_element(tile.type.element_type)
        size, is_whole = length * element_bytes(element), tuple(tile.type.shape) == self._tiles.tile
        if anchor in self.rows or size > self._room or not is_whole or not _is_expensive(tile):
            return
        self._room -= size
        with ir.InsertionPoint.at_block_begin(self._start):
            attributes = {"alignment": builder.integer_attr(64)}
            type_ = ir.MemRefType.get([length], element)
            row = builder.segmented("memref.alloca", [[], []], [type_], attributes).result
        self._tiles.store_row(row, tile)
        self.rows[anchor] = row, tile.type, wanted

    def recall(self, anchor: Anchor) -> ir.Value:
        row, kept, wanted = self.rows[anchor]
        tile = self._tiles.load_row(row, kept)
        if kept == wanted:
            return tile
        return builder.value("arith.truncf", [tile], wanted, fastmath=cancellable())


def _is_expensive(tile: ir.Value) -> bool:
    """Only what the loop at hand computes counts."""
    loop, pending, seen = ir.InsertionPoint.current.block, [tile], {tile}
    while pending:
        op = producer(pending.pop())
        if op is not None and op.block == loop:
            if is_function(op):
                return True
            pending += set(op.operands) - seen
            seen.update(op.operands)
    return False
