"""Branches around a select whose mask is true in most steps of a loop.

Attention's loop is bound by the instructions that it issues for each score. Yet a causal mask hides
scores only near the diagonal, and the sums are seldom scaled. So a thread tests once whether it
keeps all of its elements, and LLVM moves what the other operand needs into the branch too.
"""

from functools import reduce

from torch_mlir import ir

from torch_mlc.indexing import Expr
from torch_mlc.ir import builder
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import produced_by
from torch_mlc.passes.distribution import vectors
from torch_mlc.passes.distribution.thread import Thread

# With fewer elements for each test, the tests and the branch would save little.
_MIN_ELEMENTS = 8


def select_if_needed(op: ir.Operation, thread: Thread) -> ir.Value | None:
    """The result of an `arith.select` of tiles, or None if it has no cheap test."""
    mask, kept, other = (thread.values[operand] for operand in op.operands)
    tests = _tests(op.operands[0], thread, vectors.length_of(kept) // _MIN_ELEMENTS)
    if not tests:
        return None
    keeps_all = reduce(lambda *pair: builder.value("arith.andi", pair), tests)
    # Otherwise LLVM would turn the branch back into a select.
    keeps_all = builder.value("llvm.intr.expect", [keeps_all, builder.constant(keeps_all.type, 1)])
    branch = builder.create("scf.if", [keeps_all], [kept.type], regions=2)
    with ir.InsertionPoint(builder.entry_block(branch)):
        builder.create("scf.yield", [kept])
    with ir.InsertionPoint(builder.entry_block(branch, region=1)):
        builder.create("scf.yield", [builder.select(mask, kept, other)])
    return branch.result


def _tests(mask: ir.Value, thread: Thread, most: int) -> list[ir.Value]:
    """They all hold only if the thread's whole mask does. None are given in place of too many."""
    if spread := produced_by(mask, "mlc.broadcast"):
        mask = named(spread).source
    if op := produced_by(mask, "mlc.mask"):
        guards = _tightest_guards(op, thread)
        return [thread.indices.holds([guard]) for guard in guards] if len(guards) <= most else []
    flags = thread.values[mask]
    count = vectors.length_of(flags)
    is_by_row = mask.type.shape[1] == 1 and count <= most
    return [vectors.element_at(flags, n) for n in range(count)] if is_by_row else []


def _tightest_guards(op: ir.Operation, thread: Thread) -> list[Expr]:
    """As a rule, a guard differs between a thread's elements by a constant."""
    least, tile = dict[Expr, int](), op.result.type
    for element in thread.elements(tile):
        for guard in thread.apply(op, "guards", thread.coordinates(tile, element)):
            constant = guard.terms.get((), 0)
            least[guard - constant] = min(constant, least.get(guard - constant, constant))
    return [rest + constant for rest, constant in least.items()]
