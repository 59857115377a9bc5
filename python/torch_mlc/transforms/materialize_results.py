"""Puts into memory what leaves the entry function."""

from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.memory import dense_spec, is_dense_constant, is_in_memory
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.ir.graph_builder import materialize
from torch_mlc.ir.module import callee_name, entry_function, functions
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, erase, is_unused, operations, producer


@dataclass(frozen=True)
class MaterializeResults(Pass):
    """Stores each result and library operand that is not yet in memory, densely.

        return %x   ->   %m = mlc.materialize(%x);  return %m

    It also erases what upstream cannot know is dead: unused buffers and pure library calls.
    """

    name = "mlc-materialize-results"

    def run(self, module: ir.Module) -> None:
        entry, callees = entry_function(module), functions(module)
        for op in reversed(operations(body(entry))):
            if op.name == "func.call":
                removable = "mlc.pure" in callees[callee_name(op)].attributes
            else:
                removable = len(op.results) > 0
            if removable and is_unused(op):
                erase(op)
        shapes = Shapes(entry)
        for op in operations(body(entry)):
            if op.name in ("func.return", "func.call"):
                for position, value in enumerate(op.operands):
                    if _needs_buffer(value):
                        with ir.InsertionPoint(op), op.location:
                            spec = dense_spec(shapes.of(value), value.type.element_type)
                            op.operands[position] = materialize(value, spec)


def _needs_buffer(value: ir.Value) -> bool:
    op = producer(value)
    # A constant is shared by all calls, so a caller must not be handed its memory.
    return op is not None and (is_dense_constant(op) or not is_in_memory(value))
