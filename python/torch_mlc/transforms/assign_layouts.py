"""Decides which thread holds which element of each tile."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import tile_programs
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import nested_operations
from torch_mlc.ir.schedule import schedule_of


@dataclass(frozen=True)
class AssignLayouts(Pass):
    """Gives every tile the layout that follows from its program's schedule.

        tensor<2x1024xf32>   ->   tensor<2x1024xf32, #mlc.layout<[1, 8], [2, 64], [64, 1]>>

    All the tiles of a program share one, so only a reduction moves data between threads.
    """

    name = "mlc-assign-layouts"

    def run(self, module: ir.Module) -> None:
        for program in tile_programs(module):
            schedule = schedule_of(program)
            layout = schedule.layout().attribute()
            for op in nested_operations(program):
                arguments = [
                    a for region in op.regions for block in region for a in block.arguments
                ]
                for value in (*op.results, *arguments):
                    type_ = value.type
                    if not isinstance(type_, ir.RankedTensorType):
                        continue
                    pairs = zip(type_.shape, schedule.tile, strict=False)
                    if type_.rank > 2 or any(size not in (1, whole) for size, whole in pairs):
                        raise error_at(op, f"{type_} does not fit the tile {list(schedule.tile)}")
                    value.set_type(ir.RankedTensorType.get(type_.shape, type_.element_type, layout))
                    if op.name == "arith.constant":
                        _retype_constant(op)


def _retype_constant(op: ir.Operation) -> None:
    old = op.attributes["value"]
    if not isinstance(old, ir.DenseElementsAttr) or not old.is_splat:
        raise error_at(op, "a constant tile must hold one value throughout")
    op.attributes["value"] = ir.DenseElementsAttr.get_splat(op.result.type, old.get_splat_value())
