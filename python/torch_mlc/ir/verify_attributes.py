"""Verifies the `mlc.*` attributes on upstream's ops, which a dialect in Python has no hook for.

The passes trust them, since they write them. A file may have been edited.
"""

from collections.abc import Callable, Iterable, Iterator

from torch_mlir import ir

from mlc_dialects import DomainAttr, ScheduleAttr
from torch_mlc.errors import CompileError
from torch_mlc.indexing import Expr, Symbol
from torch_mlc.ir.buffers import argument_specs, dtype_of, read_buffer, result_specs
from torch_mlc.ir.builder import element_type
from torch_mlc.ir.functions import find_operations
from torch_mlc.ir.locations import error_at, error_from_mlir
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.module import (
    BLOCKS,
    COST,
    DOMAIN,
    JAM,
    LIBRARY,
    LIBRARY_CALLS,
    OUTPUTS,
    PERSISTENT,
    SCHEDULE,
    TARGET,
    THREADS,
    TIED,
    WANTS_FIXED,
    WRITTEN,
    callee_name,
    functions,
    fused_kernels,
    has_body,
    size_arguments,
    tile_programs,
)
from torch_mlc.ir.rewriting import body, integers, nested_operations, operations
from torch_mlc.ir.symbols import listed_symbols
from torch_mlc.ir.target import target_of
from torch_mlc.plan import TensorSpec


def _is(kind: type) -> Callable[[ir.Attribute], bool]:
    return lambda attribute: isinstance(attribute, kind)


def _is_integers(attribute: ir.Attribute) -> bool:
    return isinstance(attribute, ir.ArrayAttr) and all(map(_is(ir.IntegerAttr), attribute))


def _is_choices(attribute: ir.Attribute) -> bool:
    if not isinstance(attribute, ir.DictAttr):
        return False
    return all(isinstance(attribute[n].attr, ir.BoolAttr) for n in range(len(attribute)))


def _is_sizes(attribute: ir.Attribute, count: int) -> bool:
    if not isinstance(attribute, ir.AffineMapAttr):
        return False
    return attribute.value.n_dims == 0 and len(attribute.value.results) == count


_EXPECTED: dict[str, tuple[str, Callable[[ir.Attribute], bool]]] = {
    BLOCKS: ("a map from symbols to one size", lambda a: _is_sizes(a, 1)),
    COST: ("a map from symbols to one size", lambda a: _is_sizes(a, 1)),
    DOMAIN: (
        "a #mlc.domain of two sizes",
        lambda a: isinstance(a, DomainAttr) and _is_sizes(a.sizes, 2),
    ),
    JAM: ("a list of integers", _is_integers),
    LIBRARY: ("a string", _is(ir.StringAttr)),
    LIBRARY_CALLS: ("a dictionary of booleans", _is_choices),
    OUTPUTS: ("an integer", _is(ir.IntegerAttr)),
    PERSISTENT: ("an integer", _is(ir.IntegerAttr)),
    SCHEDULE: ("a #mlc.schedule", _is(ScheduleAttr)),
    TARGET: ("a string", _is(ir.StringAttr)),
    THREADS: ("an integer", _is(ir.IntegerAttr)),
    TIED: ("a list of integers", _is_integers),
    WANTS_FIXED: ("a list of integers", _is_integers),
    WRITTEN: ("a list of integers", _is_integers),
}


def check_annotations(module: ir.Module) -> None:
    listed_symbols(module)
    for op in find_operations(module.operation, {"builtin.module", "gpu.module", "func.func"}):
        for name, (expected, is_valid) in _EXPECTED.items():
            if name in op.attributes and not is_valid(op.attributes[name]):
                raise error_at(op, f"'{name}' must be {expected}")
    target_of(module.operation)
    for program in tile_programs(module):
        is_alone = len(operations(body(program.parent))) == 1
        if "sym_name" not in program.parent.attributes or not has_body(program) or not is_alone:
            raise error_at(program, "a tile program needs a body, and a named module of its own")
    for kernel in (*fused_kernels(module), *tile_programs(module)):
        for op in nested_operations(kernel):
            _check_types(op)
    callees = functions(module)
    for function in callees.values():
        _blame(function, _signature_errors(function))
        for op in operations(body(function)) if has_body(function) else ():
            if op.name == "func.call" or (op.name.startswith("mlc.") and "buffer" in op.attributes):
                _blame(op, _size_errors(_sizes_of(op, callees), len(size_arguments(function))))


def _blame(op: ir.Operation, errors: Iterator[str]) -> None:
    try:
        message = next(errors, None)
    except CompileError as error:
        message = error.message
    except ir.MLIRError as error:  # From a type with a negative size.
        message = error_from_mlir(error).message
    if message:
        raise error_at(op, message)


def _check_types(op: ir.Operation) -> None:
    """The bindings crash on a constant of some float types, such as f80."""
    try:
        for result in op.results:
            if not isinstance(result.type, ir.IndexType):
                dtype_of(element_type(result.type))
    except CompileError as error:
        raise error_at(op, error.message) from None


def _signature_errors(function: ir.Operation) -> Iterator[str]:
    attributes, signature = function.attributes, function.attributes["function_type"].value
    arguments, results = argument_specs(function), result_specs(function)
    is_size = [isinstance(type_, ir.IndexType) for type_ in signature.inputs]
    if LIBRARY in attributes:
        pairs = zip(signature.results, results, strict=True)
        if any(isinstance(type_, ir.ShapedType) and not spec for type_, spec in pairs):
            yield "each tensor that a library function gives needs 'mlc.buffer'"
        return
    if DOMAIN in attributes:
        tensors = arguments[: is_size.count(False)]
        if not all((*tensors, *results)):
            yield "a kernel takes tensors, then sizes, and each tensor needs 'mlc.buffer'"
        for name in (TIED, WRITTEN):
            if any(not 0 <= n < len(tensors) for n in integers(attributes.get(name, ()))):
                yield f"'{name}' must list positions of the kernel's tensors"
        yield from _size_errors(apply_map(attributes[DOMAIN].sizes.value), sum(is_size))
    yield from _size_errors(_spec_sizes([*arguments, *results]), sum(is_size))


def _sizes_of(op: ir.Operation, callees: dict[str, ir.Operation]) -> Iterator[Expr]:
    if op.name == "func.call":
        yield from _spec_sizes(result_specs(callees[callee_name(op)]))
    else:
        yield from _spec_sizes([read_buffer(op.attributes["buffer"], op.result.type)])
    if op.name == "mlc.alias":
        yield from apply_map(op.attributes["offset"].value)


def _spec_sizes(specs: list[TensorSpec | None]) -> Iterator[Expr]:
    return (size for spec in specs if spec for size in (*spec.shape, *spec.strides))


def _size_errors(sizes: Iterable[Expr], count: int) -> Iterator[str]:
    for size in sizes:
        if size.high < 0:
            yield f"a size, stride or offset is negative: {size}"
        for leaf in size.leaves:
            if isinstance(leaf, Symbol) and leaf.position >= count:
                yield f"the function has no 'index' argument for the symbol {leaf.key}"
