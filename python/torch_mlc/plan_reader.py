"""Reads a plan from the entry function of a fused module."""

import re
from collections.abc import Mapping
from dataclasses import replace

from torch_mlir import ir

from torch_mlc.analysis.memory import is_dense_constant, memory_root, memory_specs
from torch_mlc.errors import CompileError
from torch_mlc.indexing import ZERO, round_up
from torch_mlc.ir import builder
from torch_mlc.ir.library import read_library_call
from torch_mlc.ir.locations import error_at, origins
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.module import (
    BLOCKS,
    COST,
    LIBRARY,
    NODES,
    OVERLAPS,
    PERSISTENT,
    REFUSALS,
    SHARED_BYTES,
    THREADS,
    WANTS_FIXED,
    WRITTEN,
    callee_name,
    entry_function,
    functions,
    kernel_name,
    size_arguments,
    tied_operands,
)
from torch_mlc.ir.passes import Upstream
from torch_mlc.ir.places import read_in_place, read_places
from torch_mlc.ir.rewriting import body, integers, operations
from torch_mlc.ir.symbols import entered, listed_symbols
from torch_mlc.ir.tensor_maps import read_tensor_maps
from torch_mlc.plan import (
    FULL_ALIGNMENT,
    Alias,
    Constant,
    Kernel,
    Launch,
    Place,
    Plan,
    Step,
)


def read_plan(module: ir.Module, target: str, kernels: Mapping[str, Kernel]) -> Plan:
    with entered(listed_symbols(module)):
        return _read_plan(module, target, kernels)


def _read_plan(module: ir.Module, target: str, kernels: Mapping[str, Kernel]) -> Plan:
    entry, callees = entry_function(module), functions(module)
    specs, sizes = memory_specs(entry, callees), size_arguments(entry)
    arguments = [argument for argument in body(entry).arguments if argument not in sizes]
    slots = {argument: slot for slot, argument in enumerate(arguments)}
    steps: list[Step] = []
    written: set[int] = set()
    places: list[Place] = []
    *ops, final = operations(body(entry))
    for op in ops:
        operands = tuple(slots[operand] for operand in op.operands if operand not in sizes)
        slots.update({result: len(slots) + i for i, result in enumerate(op.results)})
        outputs = tuple((slots[result], specs.get(result)) for result in op.results)
        tensors = tuple((slot, spec) for slot, spec in outputs if spec)
        places += read_places(op, operands, [slot for slot, _ in outputs])
        found = sorted(set(origins(op.location)))
        sources = tuple(dict.fromkeys(origin.source for origin in found if origin.source))
        modules = tuple(dict.fromkeys(origin.module for origin in found if origin.module))
        callee = callees[callee_name(op)] if op.name == "func.call" else None
        if callee is not None and LIBRARY in callee.attributes:
            call = read_library_call(callee, operands, outputs, sources)
            steps.append(replace(call, node=found[0].position if found else None, modules=modules))
        elif callee is not None and callee_name(op) in kernels:
            torch_ops = tuple(origin.torch_op for origin in found)
            nodes = [node if node >= 0 else None for node in integers(op.attributes.get(NODES, ()))]
            refusals = [str(refusal.value) for refusal in op.attributes.get(REFUSALS, ())]
            notes = torch_ops, sources, tuple(nodes or [None] * len(tensors)), tuple(refusals)
            in_place = tuple(read_in_place(op, operands, [slot for slot, _ in outputs]))
            steps.append(
                Launch(kernels[callee_name(op)], operands, tensors, *notes, in_place, modules)
            )
            positions = integers(callee.attributes[WRITTEN]) if WRITTEN in callee.attributes else ()
            written.update(slots[memory_root(op.operands[position])] for position in positions)
            for (slot, _), position in zip(outputs, tied_operands(callee), strict=False):
                places.append(Place(slot, over=operands[position]))
                if operands[position] < len(arguments):
                    written.add(operands[position])
        elif op.name == "mlc.alias":
            (offset,) = apply_map(op.attributes["offset"].value)
            steps.append(Alias((operands[0],), (tensors[0],), offset))
        elif is_dense_constant(op):
            steps.append(Constant((tensors[0],), _constant_bytes(op)))
        else:
            raise error_at(op, f"the op '{op.name}' is in no kernel")
    signature = tuple(specs.get(argument) for argument in arguments)
    results = tuple(slots[operand] for operand in final.operands)
    plan = Plan(target, len(sizes), signature, tuple(sorted(written)), tuple(steps), results)
    if not listed_symbols(module):  # Whoever lists the sizes can also give them at each call.
        _check_sizes_are_bound(entry, plan)
    plan = replace(plan, wants_fixed=integers(entry.attributes.get(WANTS_FIXED, ())))
    return replace(plan, places=tuple(places), arena_bytes=_arena_bytes(entry, steps, places))


def read_kernel(code: ir.Operation, binary: bytes) -> Kernel:
    """The kernel whose module is `code`, with what a launch must know."""
    attributes = code.attributes
    blocks, threads = attributes.get(BLOCKS), attributes.get(THREADS)
    if not isinstance(blocks, ir.AffineMapAttr) or not isinstance(threads, ir.IntegerAttr):
        raise error_at(code, f"a kernel's module needs '{BLOCKS}' and '{THREADS}'")
    (count,) = apply_map(blocks.value)
    shared = attributes.get(SHARED_BYTES)
    shared_bytes = shared.value if isinstance(shared, ir.IntegerAttr) else 0
    name, overlaps, maps = kernel_name(code), OVERLAPS in attributes, read_tensor_maps(code)
    (cost,) = apply_map(attributes[COST].value) if COST in attributes else (ZERO,)
    kernel = Kernel(name, binary, count, threads.value, overlaps, shared_bytes, maps, cost=cost)
    return replace(
        kernel, persistent=attributes[PERSISTENT].value if PERSISTENT in attributes else 0
    )


def _arena_bytes(entry: ir.Operation, steps: list[Step], places: list[Place]) -> int:
    specs = {slot: spec for step in steps for slot, spec in step.outputs}
    end = 0
    for place in places:
        if place.offset is not None:
            spec = specs[place.slot]
            if spec is None or spec.bytes.constant is None:
                raise error_at(entry, "only a tensor of a fixed size can be placed in the arena")
            end = max(end, place.offset + spec.bytes.constant)
    return round_up(end, FULL_ALIGNMENT)


def _check_sizes_are_bound(entry: ir.Operation, plan: Plan) -> None:
    try:
        for number in range(plan.size_count):
            plan.size_source(number)
    except CompileError as error:
        raise error_at(entry, error.message) from None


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
