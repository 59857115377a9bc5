"""Decides which thread holds which element of each tile."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.index_ranges import size_of
from torch_mlc.indexing import ONE, ZERO
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import element_bytes
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.module import tile_programs
from torch_mlc.ir.operands import named
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, nested_operations, operations
from torch_mlc.ir.schedule import CROSSING_BYTES, Schedule, schedule_of
from torch_mlc.ir.target import is_for_cpu
from torch_mlc.ir.tile_layouts import laid_out, set_layout, tiles_of


@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Gives every tile the layout that follows from its program's schedule.

        tensor<2x1024xf32>   ->   tensor<2x1024xf32, #mlc.layout<[1, 8], [2, 64], [64, 1]>>

    The exception is a load that is contiguous down the tile, while the threads lie across it. It
    gets the transposed layout, so that it is coalesced, and an `mlc.convert_layout` after it.
    In a reduction, whose threads must lie along its rows, so does such a store, before it.
    """

    name = "mlc-assign-layouts"

    def run(self, module: ir.Module) -> None:
        for program in tile_programs(module):
            schedule = schedule_of(program)
            layout = schedule.layout()
            for op in nested_operations(program):
                for type_ in (tile.type for tile in tiles_of(op)):
                    pairs = zip(type_.shape, schedule.tile, strict=False)
                    if type_.rank > 2 or any(size not in (1, whole) for size, whole in pairs):
                        raise error_at(op, f"{type_} does not fit the tile {list(schedule.tile)}")
                set_layout(op, layout)
            if not is_for_cpu(module):
                _transpose_accesses(program, schedule)


def _transpose_accesses(program: ir.Operation, schedule: Schedule) -> None:
    ops, (rows, columns), room = operations(body(program)), schedule.tile, CROSSING_BYTES
    reduces = any(op.name == "linalg.reduce" for op in ops)
    if (layout := schedule.crossed(reduces)) is None:
        return
    # Stores get the room first. The L1 cache makes up for much of an uncoalesced load.
    stores = [op for op in ops if op.name == "mlc.store" and reduces]
    for op in (*stores, *(op for op in ops if op.name == "mlc.load")):
        tile = op.result if op.name == "mlc.load" else named(op).tile
        if tuple(tile.type.shape) != schedule.tile or not _runs_down(op):
            continue
        room -= rows * (columns + 4) * element_bytes(tile.type.element_type)
        if room < 0:
            return
        if op.name == "mlc.store":
            with ir.InsertionPoint(op), op.location:
                type_ = laid_out(tile.type, layout)
                named(op).tile = builder.value("mlc.convert_layout", [tile], type_)
            continue
        with ir.InsertionPoint.after(op), op.location:
            converted = builder.create("mlc.convert_layout", [tile], [tile.type])
        tile.replace_all_uses_except(converted.result, converted)
        set_layout(op, layout)


def _runs_down(access: ir.Operation) -> bool:
    if access.name == "mlc.load" and named(access).displacement is not None:
        return False
    offset = access.attributes["offset"].value
    symbols = [size_of(symbol) or ZERO for symbol in named(access).symbols]
    start, below, beside = (
        apply_map(offset, point, symbols)[0] for point in ((ZERO, ZERO), (ONE, ZERO), (ZERO, ONE))
    )
    return below - start == 1 and (beside - start).high > 1
