"""Barriers: `mbarrier` in shared memory, and named ones."""

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.dot_schedule import WARPGROUP
from torch_mlc.passes.nvvm.addresses import remote_pointer, shared_pointer, to_word, word


def initialize(op: ir.Operation) -> None:
    arrivals = word(op.attributes["arrivals"].value)
    builder.create("nvvm.mbarrier.init", [shared_pointer(*op.operands), arrivals])


def arrive(op: ir.Operation) -> None:
    """Even a remote arrival has the scope of one block, since the cluster's would cost a fence.
    That is enough to say that this thread has finished reading."""
    barriers, index, *rank = op.operands
    pointer = remote_pointer(barriers, index, *rank) if rank else shared_pointer(barriers, index)
    state = [] if rank else [builder.integer_type(64)]
    if expected := op.attributes["bytes"].value:
        builder.create("nvvm.mbarrier.arrive.expect_tx", [pointer, word(expected)], state)
    else:
        builder.create("nvvm.mbarrier.arrive", [pointer], state)


def arrive_after_copies(op: ir.Operation) -> None:
    counted = {"noinc": ir.BoolAttr.get(True)}
    builder.create("nvvm.cp.async.mbarrier.arrive", [shared_pointer(*op.operands)], [], counted)


def wait(op: ir.Operation, *, suspends: bool) -> None:
    """Asks until the phase has ended. `try_wait` suspends the thread for a while, if it must."""
    barriers, index, parity = op.operands
    operands = [shared_pointer(barriers, index), to_word(parity)]
    loop, i1 = builder.create("scf.while", regions=2), builder.integer_type(1)
    with ir.InsertionPoint(builder.entry_block(loop)):
        ask = "nvvm.mbarrier.try_wait" if suspends else "nvvm.mbarrier.test.wait"
        ended = builder.value(ask, operands, i1)
        again = builder.value("arith.xori", [ended, builder.constant(i1, 1)])
        builder.create("scf.condition", [again])
    with ir.InsertionPoint(builder.entry_block(loop, region=1)):
        builder.create("scf.yield")


def synchronize_warpgroup(op: ir.Operation) -> None:
    """By a named barrier. The first of those is the whole block's."""
    thread = builder.value("nvvm.read.ptx.sreg.tid.x", [], builder.integer_type(32))
    group = builder.value("arith.divui", [thread, word(WARPGROUP)])
    number = builder.value("arith.addi", [group, word(1)])
    builder.segmented("nvvm.barrier", [[number], [word(WARPGROUP)]], [])
