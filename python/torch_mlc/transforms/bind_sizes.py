"""Gives IR from elsewhere the buffer attributes and symbolic sizes that our own IR has."""

from dataclasses import dataclass

from torch_mlir import ir

from mlc_dialects import OpaqueType
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.shapes import indexing_maps, output_operand
from torch_mlc.indexing import Expr, as_expr, symbol
from torch_mlc.ir.buffers import argument_specs, set_argument_specs
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import entry_function, size_arguments
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, operations, produced_by

_Dim = tuple[ir.Value, int] | int


@dataclass(frozen=True)
class BindSizes(Pass):
    """Describes each argument that has no `mlc.buffer` as dense, and names its unknown sizes.

        @main(%x: tensor<?x8xf32>)   ->   @main(%x: tensor<?x8xf32> {(s0, 8)}, %s0: index)

    Sizes that a linalg op requires to be equal get one symbol, so the runtime checks them.
    """

    name = "mlc-bind-sizes"

    def run(self, module: ir.Module) -> None:
        entry = entry_function(module)
        block, specs = body(entry), argument_specs(entry)
        equal = _EqualDims(operations(block))
        known = len(size_arguments(entry))
        symbols: dict[_Dim, Expr] = {}

        def size(dim: _Dim) -> Expr:
            root = equal.find(dim)
            if isinstance(root, int):
                return as_expr(root)
            return symbols.setdefault(root, symbol(known + len(symbols)))

        for position, argument in enumerate(list(block.arguments)):
            type_ = argument.type
            if specs[position] or isinstance(type_, ir.IndexType | OpaqueType):
                continue
            if not isinstance(type_, ir.RankedTensorType) or type_.encoding is not None:
                raise error_at(entry, f"argument {position} must be a ranked tensor, not {type_}")
            shape = tuple(size(_dim(argument, axis)) for axis in range(type_.rank))
            specs[position] = dense_spec(shape, type_.element_type)
        for _ in symbols:
            block.add_argument(ir.IndexType.get(), entry.location)
        results = entry.attributes["function_type"].value.results
        signature = ir.FunctionType.get([argument.type for argument in block.arguments], results)
        entry.attributes["function_type"] = ir.TypeAttr.get(signature)
        set_argument_specs(entry, [*specs, *[None] * len(symbols)])


def _dim(tensor: ir.Value, axis: int) -> _Dim:
    return (tensor, axis) if tensor.type.is_dynamic_dim(axis) else tensor.type.shape[axis]


class _EqualDims:
    """A union-find over unknown dimensions, in which a constant is its own root."""

    def __init__(self, ops: list[ir.Operation]) -> None:
        self._parent: dict[_Dim, _Dim] = {}
        for op in ops:
            if op.name == "linalg.generic":
                self._join_loops(op)
            elif op.name == "tensor.empty":
                self._join_sizes(op)

    def find(self, dim: _Dim) -> _Dim:
        while dim in self._parent:
            dim = self._parent[dim]
        return dim

    def _join(self, first: _Dim, second: _Dim) -> None:
        first, second = sorted(map(self.find, (first, second)), key=lambda d: isinstance(d, int))
        if first != second and not isinstance(first, int):
            self._parent[first] = second

    def _join_loops(self, op: ir.Operation) -> None:
        loops: dict[int, _Dim] = {}
        maps = indexing_maps(op)
        tied = [(result, maps[output_operand(result)]) for result in op.results]
        for tensor, affine_map in (*zip(op.operands, maps, strict=True), *tied):
            for axis, index in enumerate(affine_map.results):
                if isinstance(index, ir.AffineDimExpr):
                    dim = _dim(tensor, axis)
                    self._join(dim, loops.setdefault(index.position, dim))

    def _join_sizes(self, op: ir.Operation) -> None:
        type_ = op.result.type
        axes = [axis for axis in range(type_.rank) if type_.is_dynamic_dim(axis)]
        for axis, size in zip(axes, op.operands, strict=True):
            query = produced_by(size, "tensor.dim")
            which = None if query is None else produced_by(query.operands[1], "arith.constant")
            if query is not None and which is not None:
                self._join(
                    (op.result, axis), _dim(query.operands[0], which.attributes["value"].value)
                )
