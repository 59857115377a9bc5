"""Which values of a function are in memory, and how they lie there."""

from collections.abc import Mapping

from torch_mlir import ir

from torch_mlc.indexing import Shape, as_expr, dense_strides
from torch_mlc.ir.buffers import argument_specs, dtype_of, read_buffer, result_specs
from torch_mlc.ir.module import callee_name
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, operations, produced_by, producer
from torch_mlc.plan import TensorSpec

MAX_EXCESS = 4
"""A value is stored whole for a part of it this small, such as a third for each of Q, K and V."""


def is_dense_constant(op: ir.Operation) -> bool:
    """A constant with different elements. It is kept in memory, while a splat is folded."""
    if op.name != "arith.constant" or not isinstance(op.result.type, ir.RankedTensorType):
        return False
    value = op.attributes["value"]
    return not (isinstance(value, ir.DenseElementsAttr) and value.is_splat)


def is_in_memory(value: ir.Value) -> bool:
    op = producer(value)
    return (
        op is None
        or op.name in ("func.call", "mlc.materialize", "mlc.alias", "mlc.scatter", "mlc.band_sums")
        or is_dense_constant(op)
    )


def memory_root(value: ir.Value) -> ir.Value:
    """The value that owns the memory which an alias sees."""
    while (alias := produced_by(value, "mlc.alias")) is not None:
        value = named(alias).source
    return value


def dense_spec(shape: Shape, element: ir.Type, order: tuple[int, ...] | None = None) -> TensorSpec:
    return TensorSpec(dtype_of(element), shape, dense_strides(shape, order))


def memory_specs(
    function: ir.Operation, callees: Mapping[str, ir.Operation]
) -> dict[ir.Value, TensorSpec]:
    """The spec of every tensor in the function that is in memory."""
    block = body(function)
    specs = dict(zip(block.arguments, argument_specs(function), strict=True))
    results: dict[str, list[TensorSpec | None]] = {}
    for op in operations(block):
        if op.name == "func.call":
            name = callee_name(op)
            if name not in results:
                results[name] = result_specs(callees[name])
            specs.update(zip(op.results, results[name], strict=True))
        elif op.name in ("mlc.materialize", "mlc.alias"):
            specs[op.result] = read_buffer(op.attributes["buffer"], op.result.type)
        elif op.name == "mlc.scatter":
            specs[op.result] = specs.get(named(op).destination)
        elif is_dense_constant(op) or op.name == "mlc.band_sums":
            type_, order = op.result.type, (1, 0) if op.name == "mlc.band_sums" else None
            specs[op.result] = dense_spec(static_shape(type_), type_.element_type, order)
    return {value: spec for value, spec in specs.items() if spec}


def static_shape(type_: ir.RankedTensorType) -> Shape:
    return tuple(map(as_expr, type_.shape))
