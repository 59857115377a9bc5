"""Tile programs to vector code for a CPU."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.distribution.distributor import Combine, Distributor
from torch_mlc.distribution.thread import Thread
from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import THREADS, symbol_name, tile_programs
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, erase
from torch_mlc.ir.schedule import schedule_of
from torch_mlc.plan import FAULT_BITS


@dataclass(frozen=True)
class TileToVector(Pass):
    """Turns each tile into one vector, and loops over a range of blocks.

        func @k(%x, %y)   ->   func @k(%x, %y, %status, %first, %stop) { scf.for %block = ... }

    A check that fails sets a bit of `%status`.
    """

    name = "mlc-tile-to-vector"

    def run(self, module: ir.Module) -> None:
        for program in tile_programs(module):
            with ir.InsertionPoint(program), program.location:
                _build_function(program)
            program.parent.attributes[THREADS] = builder.integer_attr(1)
            erase(program)


def _build_function(program: ir.Operation) -> None:
    schedule, index = schedule_of(program), ir.IndexType.get()
    if schedule.thread_count != 1:
        raise error_at(program, "a schedule for a CPU must have threads [1, 1]")
    types = [argument.type for argument in body(program).arguments]
    types += [ir.MemRefType.get([], builder.integer_type(32)), index, index]
    block = builder.entry_block(builder.function(symbol_name(program), types, []), types)
    *arguments, status, first, stop = block.arguments
    with ir.InsertionPoint(block):
        _, inside = builder.loop(first, stop, builder.constant(index, 1))
        builder.create("func.return")
    with ir.InsertionPoint(inside):
        distributor = _CpuDistributor(Thread(schedule.layout(), None), inside.arguments[0], status)
        distributor.lower_program(program, arguments)
        builder.create("scf.yield")


class _CpuDistributor(Distributor):
    widest_access = None

    def __init__(self, thread: Thread, block_id: ir.Value, status: ir.Value) -> None:
        super().__init__(thread, block_id)
        self._status = status

    def combine_threads(self, partial: list[ir.Value], combine: Combine) -> list[ir.Value]:
        return partial

    def exchange(self, vector: ir.Value, distance: int) -> ir.Value:
        raise AssertionError("a CPU's block has one thread")

    def redistribute(self, op: ir.Operation) -> ir.Value:
        return self.values[op.operands[0]]

    def fail_if(self, failed: ir.Value, fault: str) -> None:
        with builder.only_if(failed):
            bits = builder.value("memref.load", [self._status], builder.integer_type(32))
            bit = builder.constant(bits.type, FAULT_BITS[fault])
            builder.create("memref.store", [builder.value("arith.ori", [bits, bit]), self._status])
