"""Reads a plan from the entry function of a fused module."""

import re
from collections.abc import Mapping

from torch_mlir import ir

from torch_mlc.analysis.memory import is_dense_constant, memory_root, memory_specs
from torch_mlc.indexing import symbol
from torch_mlc.ir import builder
from torch_mlc.ir.library import read_library_call
from torch_mlc.ir.locations import error_at, origins
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.module import (
    LIBRARY,
    WRITTEN,
    callee_name,
    entry_function,
    functions,
    size_arguments,
)
from torch_mlc.ir.passes import Upstream
from torch_mlc.ir.rewriting import body, integers, operations
from torch_mlc.plan import Alias, Constant, Kernel, Launch, Plan, Step, TensorSpec


def read_plan(module: ir.Module, target: str, kernels: Mapping[str, Kernel]) -> Plan:
    entry, callees = entry_function(module), functions(module)
    specs, sizes = memory_specs(entry, callees), size_arguments(entry)
    arguments = [argument for argument in body(entry).arguments if argument not in sizes]
    slots = {argument: slot for slot, argument in enumerate(arguments)}
    steps: list[Step] = []
    written: set[int] = set()
    *ops, final = operations(body(entry))
    for op in ops:
        operands = tuple(slots[operand] for operand in op.operands if operand not in sizes)
        slots.update({result: len(slots) + i for i, result in enumerate(op.results)})
        outputs = tuple((slots[result], specs.get(result)) for result in op.results)
        tensors = tuple((slot, spec) for slot, spec in outputs if spec)
        found = sorted(set(origins(op.location)))
        sources = tuple(dict.fromkeys(origin.source for origin in found if origin.source))
        callee = callees[callee_name(op)] if op.name == "func.call" else None
        if callee is not None and LIBRARY in callee.attributes:
            steps.append(read_library_call(callee, operands, outputs, sources))
        elif callee is not None and callee_name(op) in kernels:
            torch_ops = tuple(origin.torch_op for origin in found)
            steps.append(Launch(kernels[callee_name(op)], operands, tensors, torch_ops, sources))
            positions = integers(callee.attributes[WRITTEN]) if WRITTEN in callee.attributes else ()
            written.update(slots[memory_root(op.operands[position])] for position in positions)
        elif op.name == "mlc.alias":
            (offset,) = apply_map(op.attributes["offset"].value)
            steps.append(Alias((operands[0],), (tensors[0],), offset))
        elif is_dense_constant(op):
            steps.append(Constant((tensors[0],), _constant_bytes(op)))
        else:
            raise error_at(op, f"the op '{op.name}' is in no kernel")
    signature = tuple(specs.get(argument) for argument in arguments)
    _check_sizes_are_bound(entry, signature, len(sizes))
    results = tuple(slots[operand] for operand in final.operands)
    return Plan(target, len(sizes), signature, tuple(sorted(written)), tuple(steps), results)


def _check_sizes_are_bound(
    entry: ir.Operation, arguments: tuple[TensorSpec | None, ...], count: int
) -> None:
    sizes = {size for spec in arguments if spec for size in spec.shape}
    for position in range(count):
        if symbol(position) not in sizes:
            raise error_at(entry, f"the size s{position} is no dimension of any argument")


def _constant_bytes(op: ir.Operation) -> bytes:
    value, element = op.attributes["value"], op.result.type.element_type
    if not isinstance(value, ir.DenseElementsAttr):
        return _resource_bytes(op)
    if isinstance(element, ir.IntegerType):
        size = max(element.width // 8, 1)
        return b"".join((int(n) % (1 << 8 * size)).to_bytes(size, "little") for n in value)
    if isinstance(element, ir.F32Type | ir.F64Type):
        return bytes(memoryview(value))
    return _half_bytes(op)


def _half_bytes(op: ir.Operation) -> bytes:
    """Upstream's folder turns the floats into integers, which the bindings can read."""
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        type_ = builder.with_element(op.result.type, builder.integer_type(16))
        function = builder.function("bits", [], [type_])
    with ir.InsertionPoint(builder.entry_block(function)):
        builder.create("func.return", [builder.value("arith.bitcast", [op.clone().result], type_)])
    Upstream("canonicalize").run(scratch)
    return _constant_bytes(operations(body(operations(scratch.body)[0]))[0])


def _resource_bytes(op: ir.Operation) -> bytes:
    """A resource is printed after its op, in hex, behind four bytes of alignment."""
    scratch = ir.Module.create()
    with ir.InsertionPoint(scratch.body):
        op.clone()
    blob = re.search(r'"0x[0-9A-F]{8}([0-9A-F]*)"', str(scratch))
    if blob is None:
        raise error_at(op, "the constant's data is not in the file")
    return bytes.fromhex(blob[1])
