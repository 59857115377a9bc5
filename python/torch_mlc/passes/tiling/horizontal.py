"""A kernel of many independent updates, such as an optimizer's or the casts of a model's weights,
gives each its own blocks.

A thread that did them all would hold every result until its last load, and idle past the end of
each short tensor.
"""

from collections.abc import Sequence
from itertools import accumulate

from torch_mlir import ir

from torch_mlc.analysis.kernel.fused_kernel import FusedKernel
from torch_mlc.analysis.kernel.updates import Update
from torch_mlc.indexing import ONE, ZERO, as_expr, ceil_div
from torch_mlc.ir.schedule import Schedule
from torch_mlc.passes.tiling.row_program import TileProgram
from torch_mlc.passes.tiling.tile_builder import TileBuilder, Window

# A block skips each of the other updates, which takes a few instructions.
_TILES_OF_A_BLOCK = 4


def build_updates(
    kernel: FusedKernel,
    updates: Sequence[Update],
    schedule: Schedule,
    arguments: Sequence[ir.Value],
) -> TileBuilder:
    counts = [ceil_div(update.size, schedule.tile[0]) for update in updates]
    *firsts, total = accumulate((ceil_div(n, _TILES_OF_A_BLOCK) for n in counts), initial=0)
    tiles, axes = TileBuilder(kernel, arguments, as_expr(total)), (kernel.row, kernel.column)
    for update, count, first in zip(updates, counts, firsts, strict=True):
        with tiles.share_of(count, first, _TILES_OF_A_BLOCK) as tile:
            origin = tile * schedule.tile[0], ZERO
            window = Window(axes, (as_expr(update.size), ONE), schedule.tile, origin)
            TileProgram(kernel, tiles.over(window)).store(update.stores)
    return tiles
