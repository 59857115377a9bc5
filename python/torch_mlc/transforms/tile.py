"""Carries out each kernel's schedule."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.kernel import FusedKernel
from torch_mlc.indexing import LARGEST_SIZE
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import stored_element
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import (
    BLOCKS,
    OUTPUTS,
    SCHEDULE,
    code_name,
    fused_kernels,
    size_arguments,
    symbol_name,
    tied_operands,
)
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import attributes_of, erase
from torch_mlc.ir.schedule import schedule_of
from torch_mlc.plan import TensorSpec
from torch_mlc.tiling.program import TileProgram
from torch_mlc.tiling.tile_builder import TileBuilder


@dataclass(frozen=True)
class Tile(Pass):
    """Replaces each kernel's body by the program of one block, in a module of its own.

        %y = linalg.generic ins(%x) { math.exp }   ->   %b = mlc.block_id
                                                        %t = mlc.load(%x, %b) {d0 + s0 * 1024}
                                                        mlc.store(math.exp %t, %y, %b)

    The program takes flat buffers, inputs and then results, followed by the symbolic sizes.
    """

    name = "mlc-tile"

    def run(self, module: ir.Module) -> None:
        for function in fused_kernels(module):
            with ir.InsertionPoint(function), function.location:
                attributes = attributes_of(function)
                _build_code(function)
                attributes.pop(SCHEDULE)
                builder.create("func.func", attributes=attributes, regions=1)
            erase(function)


def _build_code(function: ir.Operation) -> None:
    kernel, schedule, name = FusedKernel(function), schedule_of(function), symbol_name(function)
    if any(
        size == 1 and n > 1
        for size, n in zip((kernel.rows, kernel.columns), schedule.tile, strict=True)
    ):
        raise error_at(function, "along an axis of size one, the tile must have size one")
    types = [*map(_buffer_type, kernel.buffers, kernel.elements)]
    types += [size.type for size in size_arguments(function)]
    symbol = {"sym_name": ir.StringAttr.get(code_name(name))}
    code = builder.create("builtin.module", attributes=symbol, regions=1)
    with ir.InsertionPoint(builder.entry_block(code)):
        program = builder.function(name, types, [])
    program.attributes[SCHEDULE] = function.attributes[SCHEDULE]
    block = builder.entry_block(program, types)
    with ir.InsertionPoint(block):
        tiles = TileBuilder(kernel, schedule, list(block.arguments))
        if tiles.blocks != 0:
            TileProgram(kernel, tiles).build()
        builder.create("func.return")
    code.attributes[BLOCKS] = tiles.block_count
    fresh = len(kernel.buffers) - len(kernel.inputs) - len(tied_operands(function))
    code.attributes[OUTPUTS] = builder.integer_attr(fresh)


def _buffer_type(spec: TensorSpec, element: ir.Type) -> ir.MemRefType:
    """Only a static memref is passed as a bare pointer, so a symbolic size gets its bound."""
    return ir.MemRefType.get([min(spec.span.high, LARGEST_SIZE)], stored_element(element))
