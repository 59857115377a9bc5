"""What distributing any tile program over the threads of a GPU takes."""

from collections.abc import Sequence

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import produced_by
from torch_mlc.ir.target import target_of
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.distributor import Combine, Distributor
from torch_mlc.passes.distribution.lane_steps import SAME, LaneSteps
from torch_mlc.passes.distribution.scatters import store_at
from torch_mlc.passes.distribution.thread import Thread
from torch_mlc.passes.gpu.accesses import GpuAccess
from torch_mlc.passes.gpu.block import Block
from torch_mlc.passes.gpu.realigned_loads import RealignedLoad, fills_ring
from torch_mlc.passes.gpu.reduction_tail import ending_in_one_warp
from torch_mlc.plan import FULL_ALIGNMENT


class GpuDistributor(Distributor):
    access = GpuAccess

    def __init__(self, thread: Thread, block_id: ir.Value, block: Block) -> None:
        super().__init__(thread, block_id)
        self.block = block

    def lower_program(self, program: ir.Operation, arguments: Sequence[ir.Value]) -> None:
        with ending_in_one_warp(program, self.thread):
            super().lower_program(program, arguments)

    def _load(self, op: ir.Operation) -> list[ir.Value]:
        if not fills_ring(op):
            return super()._load(op)
        return [RealignedLoad(op, self.thread.holder_of(op.result.type)).load()]

    def _elementwise(self, op: ir.Operation) -> list[ir.Value]:
        if op.name != "arith.select" or not self._selects_words(op):
            return super()._elementwise(op)
        mask, *sides = (self.values[operand] for operand in op.operands)
        count = vectors.length_of(mask) // 2
        words = vectors.vector_type(count, builder.integer_type(32))
        operands = [vectors.pick(mask, range(0, 2 * count, 2))]
        operands += [builder.value("vector.bitcast", [side], words) for side in sides]
        chosen = builder.value("arith.select", operands, words)
        return [builder.value("vector.bitcast", [chosen], sides[0].type)]

    def _selects_words(self, op: ir.Operation) -> bool:
        """Whether a mask takes both halves of each register alike, so they need not be parted."""
        tile, spread = op.result.type, produced_by(op.operands[0], "mlc.broadcast")
        mask = op.operands[0] if spread is None else named(spread).source
        if not produced_by(mask, "mlc.mask") or getattr(tile.element_type, "width", 0) != 16:
            return False
        held = self.thread.held(tile)
        axis = int(held[-1] > 1) * (len(held) - 1)
        is_paired = held[axis] % 2 == self.thread.layout.vector[axis] % 2 == 0
        return is_paired and LaneSteps(self.thread, axis, 2).of(mask) == SAME

    def fail_if(self, failed: ir.Value, fault: str) -> None:
        # Eager does not check a divisor on a GPU either: the result is unspecified.
        if fault == "index":
            passed = builder.value("arith.xori", [failed, builder.constant(failed.type, 1)])
            # The location would become part of the binary, which identical kernels share.
            with ir.Location.unknown():
                message = ir.StringAttr.get("index out of range")
                builder.create("cf.assert", [passed], [], {"msg": message})

    def _store_at(self, op: ir.Operation) -> list[ir.Value]:
        target, width = target_of(op), FULL_ALIGNMENT
        if op.attributes["combine"].value == "add":
            is_f32 = isinstance(named(op).tile.type.element_type, ir.F32Type)
            width = 4 if is_f32 and target is not None and target.has_vector_atomics else 1
        store_at(op, self.thread, is_atomic=True, max_width=width)
        return []

    def combine_threads(self, partial: list[ir.Value], combine: Combine) -> list[ir.Value]:
        return self.block.reduce(partial, combine)

    def exchange(self, vector: ir.Value, distance: int) -> ir.Value:
        return self.block.exchange(vector, distance)

    def redistribute(self, op: ir.Operation) -> ir.Value:
        (source,), tile = op.operands, op.result.type
        holder = self.thread.holder_of(source.type)
        return self.block.redistribute(self.values[source], holder, source.type, tile)

    def stash(self, op: ir.Operation) -> list[ir.Value]:
        return [self.block.stash(self.values[named(op).tile])]

    def unstash(self, op: ir.Operation) -> list[ir.Value]:
        if produced_by(named(op).stash, "mlc.stash") is None:
            raise error_at(op, "a stash must come from 'mlc.stash'")
        type_ = self.thread.local_type(op.result.type)
        return [self.block.unstash(self.values[named(op).stash], type_)]
