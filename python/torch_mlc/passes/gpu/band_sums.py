"""A warpgroup's sums down the columns of its 64 rows of an epilogue's tile.

Each thread adds its two rows, which leaves 32 lines in the scratch. Each warp then adds up a
quarter of the columns. The order is fixed, so the sums repeat bit for bit.
"""

from functools import reduce

from torch_mlir import ir

from torch_mlc.indexing import Expr
from torch_mlc.ir import builder
from torch_mlc.ir.module import BAND_ROWS
from torch_mlc.ir.operands import named
from torch_mlc.ir.schedule import WARP, WARP_ROWS
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.thread import Thread
from torch_mlc.passes.gpu.block import Block
from torch_mlc.passes.gpu.warps import WarpScratch, synchronize_warp

_WARPS, _LINES_OF_A_WARP = BAND_ROWS // WARP_ROWS, WARP_ROWS // 2


def store_sums(
    op: ir.Operation, thread: Thread, block: Block, scratch: WarpScratch, team: Expr
) -> None:
    """The tile has the accumulators' layout."""
    tile, indices = named(op).tile, thread.indices
    (rows, columns), (down, across) = tile.type.shape, thread.position
    first_line = team * (rows // 2)
    sums = _added(*vectors.split(thread.values[tile], columns // 4))
    synchronize_warp()
    for number, pair in enumerate(vectors.split(sums, 2)):
        column = thread.layout.coordinate(1, across, 2 * number)
        scratch.write_floats(pair, thread, first_line + down, column)
    builder.create("mlc.synchronize_warpgroup")

    share, warp = columns // _WARPS, down // _LINES_OF_A_WARP
    lane, band = down % _LINES_OF_A_WARP * 4 + across, warp // _WARPS
    column, start = warp % _WARPS * share + lane % share, first_line + band * WARP + lane // share
    lines = (start + step for step in range(0, WARP, WARP // share))
    parts = [scratch.read_float(thread, line, column) for line in lines]
    builder.create("mlc.synchronize_warpgroup")
    total = reduce(_added, parts)
    for distance in (share << n for n in range((WARP // share).bit_length() - 1)):
        total = _added(total, block.exchange(total, distance))

    place = band * BAND_ROWS, column
    (offset,), guards = (thread.apply(op, name, place) for name in ("offset", "guards"))
    with builder.only_if(indices.holds([share - 1 - lane, *guards])), indices.scope():
        operands = [total, thread.values[named(op).buffer], indices.index(offset)]
        builder.create("vector.store", operands, [], {"alignment": builder.integer_attr(4)})


def _added(left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.value("arith.addf", [left, right])
