"""Searching a function, and keeping its type in step with its body."""

from collections.abc import Container

from torch_mlir import ir

from torch_mlc.ir.rewriting import body, terminator


def find_operations(function: ir.Operation, names: Container[str]) -> list[ir.Operation]:
    """The ops with these names at any depth, in program order, parents first."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op.operation)
        return ir.WalkResult.ADVANCE

    function.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def update_signature(function: ir.Operation) -> None:
    """To be called after arguments or results were retyped, or added at the end."""
    block = body(function)
    inputs = [argument.type for argument in block.arguments]
    results = [value.type for value in terminator(block).operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
    for name, types in (("arg_attrs", inputs), ("res_attrs", results)):
        if name in function.attributes:
            entries = list(function.attributes[name])
            entries += [ir.DictAttr.get({})] * (len(types) - len(entries))
            function.attributes[name] = ir.ArrayAttr.get(entries)
