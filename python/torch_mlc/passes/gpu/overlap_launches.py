"""Programmatic dependent launch."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.ir import builder
from torch_mlc.ir.module import (
    EARLY,
    HOLDS_BACK,
    INDEPENDENT,
    OVERLAPS,
    code_modules,
    functions,
    symbol_name,
)
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, nested_operations, operations, producer, used_values, users
from torch_mlc.targets.description import Target

_READS = {"memref.load", "vector.load", "vector.maskedload", "memref.prefetch"}
_READS |= {"mlc.copy_async", "mlc.copy_box", "mlc.prefetch_box"}


@dataclass(frozen=True)
class OverlapLaunches(TargetPass):
    """Lets a kernel's blocks start while the kernel before it ends, which hides the launch.

        gpu.func @k(...) kernel {   ->   gpu.func @k(...) kernel {
                                           nvvm.griddepcontrol wait
                                           nvvm.griddepcontrol launch_dependents

    The wait returns once all earlier work is over. It comes before any access to global memory,
    except for the loads that are marked `mlc.early`. Those rely on the order of the two ops.
    An `mlc.independent` matmul runs beside the one before it, and waits only before it stores,
    since its results may take the memory that the other is reading. One that
    `mlc.holds_back` lets the next kernel start only when it comes to its stores.
    """

    name = "mlc-overlap-launches"

    def run_for(self, module: ir.Module, target: Target) -> None:
        if not target.has_pdl:
            return
        declarations = functions(module)
        for code in code_modules(module):
            kernels = [op for op in operations(body(code)) if op.name == "gpu.func"]
            if not kernels or OVERLAPS in code.attributes:
                continue
            code.attributes[OVERLAPS] = ir.UnitAttr.get()
            for kernel in kernels:
                first = _after_early_loads(kernel) or _first_access(kernel)
                declaration = declarations.get(symbol_name(kernel))
                for action, mark in (("wait", INDEPENDENT), ("launch_dependents", HOLDS_BACK)):
                    is_late = declaration is not None and mark in declaration.attributes
                    place = _first_store(kernel) if is_late else None
                    with ir.InsertionPoint(place or first), kernel.location:
                        kind = ir.Attribute.parse(f"#nvvm<grid_dep_action {action}>")
                        builder.create("nvvm.griddepcontrol", attributes={"kind": kind})


def _after_early_loads(kernel: ir.Operation) -> ir.Operation | None:
    """Moves them to the start, with their addresses, and gives the op that follows them."""
    ops = operations(body(kernel))
    early: set[ir.Operation | None] = {op for op in ops if EARLY in op.attributes}
    if not early:
        return None
    for op in reversed(ops):
        if op in early:
            early.update(map(producer, used_values(op)))
    first = next(op for op in ops if op not in early)
    for op in ops[ops.index(first) :]:
        if op in early:
            op.move_before(first)
    with ir.InsertionPoint(first), kernel.location:
        builder.create("gpu.barrier")  # ptxas would move loads down past the wait, but not this.
    return first


def _first_store(kernel: ir.Operation) -> ir.Operation | None:
    """Or what holds it in the epilogue's own block, if that block has all the stores."""
    outer = {kernel}
    for op in (op for op in nested_operations(kernel) if op.name == "mlc.barrier_wait"):
        while (op := op.parent) not in outer:
            outer.add(op)
    stores: dict[ir.Operation, None] = {}
    buffers = {a for a in body(kernel).arguments if isinstance(a.type, ir.MemRefType)}
    for op in nested_operations(kernel):
        if op.name not in _READS and not buffers.isdisjoint(op.operands):
            while op.parent not in outer:
                op = op.parent
            stores[op] = None
    return next(iter(stores)) if len({op.block for op in stores}) == 1 else None


def _first_access(kernel: ir.Operation) -> ir.Operation:
    """A matmul sets up its barriers and asks for its operands' descriptions before it.
    Other kernels wait at once: with the wait among their loads, ptxas issues some of those late."""
    ops = operations(body(kernel))
    if not any(op.name == "mlc.barrier_init" for op in nested_operations(kernel)):
        return ops[0]
    accesses = {ops[-1]}
    for buffer in (a for a in body(kernel).arguments if isinstance(a.type, ir.MemRefType)):
        for op in (op for op in users(buffer) if op.name != "mlc.prefetch_box"):
            while op.parent != kernel:
                op = op.parent
            accesses.add(op)
    return next(op for op in ops if op in accesses)
