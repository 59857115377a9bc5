"""Tile programs to `gpu.func`s."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.distribution.block import Block
from torch_mlc.distribution.distributor import Combine, Distributor
from torch_mlc.distribution.thread import Thread
from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.maps import apply_map, map_attr, size_symbols
from torch_mlc.ir.module import BLOCKS, THREADS, tile_programs
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import attributes_of, body, erase, operations, produced_by
from torch_mlc.ir.schedule import RESIDENT_THREADS, schedule_of
from torch_mlc.plan import FULL_ALIGNMENT


@dataclass(frozen=True)
class TileToGpu(Pass):
    """Distributes each tile over the threads of a block, as its layout says.

    mlc.load : tensor<1x1024xbf16>   ->   vector.load {alignment = 16} : vector<8xbf16>
    linalg.reduce                    ->   gpu.shuffle, then shared memory across warps
    """

    name = "mlc-tile-to-gpu"

    def run(self, module: ir.Module) -> None:
        for program in tile_programs(module):
            code = program.parent
            with ir.InsertionPoint(code), program.location:
                _build_module(program, attributes_of(code))
            erase(code)


def _build_module(program: ir.Operation, attributes: dict[str, ir.Attribute]) -> None:
    schedule = schedule_of(program)
    cluster, threads = schedule.cluster, schedule.thread_count // schedule.cluster
    attributes[THREADS] = builder.integer_attr(threads)
    if cluster > 1 and isinstance(blocks := attributes.get(BLOCKS), ir.AffineMapAttr):
        counts = [count * cluster for count in apply_map(blocks.value)]
        attributes[BLOCKS] = map_attr(counts, (), size_symbols(blocks.value.n_symbols))
    code = builder.entry_block(builder.create("gpu.module", attributes=attributes, regions=1))
    types = [argument.type for argument in body(program).arguments]
    # No argument is `noalias`, because a result may be written over an input.
    kernel_attributes = {
        "sym_name": program.attributes["sym_name"],
        "function_type": program.attributes["function_type"],
        "kernel": ir.UnitAttr.get(),
        "known_block_size": ir.DenseI32ArrayAttr.get([threads, 1, 1]),
    }
    if cluster > 1:
        kernel_attributes["known_cluster_size"] = ir.DenseI32ArrayAttr.get([cluster, 1, 1])
    if any(op.name == "mlc.stash" for op in operations(body(program))):
        # Left alone, ptxas would take so many registers that one block fills an SM.
        resident = max(RESIDENT_THREADS // threads, 1)
        kernel_attributes["nvvm.minctasm"] = ir.IntegerAttr.get(builder.integer_type(32), resident)
    with ir.InsertionPoint(code):
        kernel = builder.create("gpu.func", attributes=kernel_attributes, regions=1)
    block = builder.entry_block(kernel, types)
    with ir.InsertionPoint(block):
        along_x = ir.Attribute.parse("#gpu<dim x>")
        thread_id, block_id = (
            builder.value(name, [], ir.IndexType.get(), dimension=along_x)
            for name in ("gpu.thread_id", "gpu.block_id")
        )
        if cluster > 1:  # To the layout, a cluster is one large block.
            size, count = (builder.constant(block_id.type, n) for n in (threads, cluster))
            rank = builder.value("arith.remui", [block_id, count])
            first = builder.value("arith.muli", [rank, size])
            thread_id = builder.value("arith.addi", [first, thread_id])
            block_id = builder.value("arith.divui", [block_id, count])
        thread = Thread(schedule.layout(), thread_id)
        distributor = _GpuDistributor(thread, block_id, Block(kernel, thread, cluster))
        distributor.lower_program(program, list(block.arguments))
        builder.create("gpu.return")


class _GpuDistributor(Distributor):
    widest_access = FULL_ALIGNMENT

    def __init__(self, thread: Thread, block_id: ir.Value, block: Block) -> None:
        super().__init__(thread, block_id)
        self._block = block

    def fail_if(self, failed: ir.Value, fault: str) -> None:
        # Eager does not check a divisor on a GPU either: the result is unspecified.
        if fault == "index":
            passed = builder.value("arith.xori", [failed, builder.constant(failed.type, 1)])
            # The location would become part of the binary, which identical kernels share.
            with ir.Location.unknown():
                message = ir.StringAttr.get("index out of range")
                builder.create("cf.assert", [passed], [], {"msg": message})

    def combine_threads(self, partial: list[ir.Value], combine: Combine) -> list[ir.Value]:
        return self._block.reduce(partial, combine)

    def exchange(self, vector: ir.Value, distance: int) -> ir.Value:
        return self._block.exchange(vector, distance)

    def redistribute(self, op: ir.Operation) -> ir.Value:
        (source,), tile = op.operands, op.result.type
        holder = self.thread.holder_of(source.type)
        return self._block.redistribute(self.values[source], holder, source.type, tile)

    def stash(self, op: ir.Operation) -> list[ir.Value]:
        return [self._block.stash(self.values[op.operands[0]])]

    def unstash(self, op: ir.Operation) -> list[ir.Value]:
        if produced_by(op.operands[0], "mlc.stash") is None:
            raise error_at(op, "a stash must come from 'mlc.stash'")
        type_ = self.thread.local_type(op.result.type)
        return [self._block.unstash(self.values[op.operands[0]], type_)]
