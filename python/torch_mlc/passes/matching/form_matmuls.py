"""Finds the contractions that deserve a tiled matmul."""

from dataclasses import dataclass
from functools import partial, reduce

from torch_mlir import ir

from torch_mlc.analysis.accesses import output_axes
from torch_mlc.analysis.contractions import (
    BATCH,
    Contraction,
    K,
    M,
    N,
    contraction_of,
    is_zero,
)
from torch_mlc.analysis.shapes import Shapes, indexing_maps
from torch_mlc.indexing import ZERO, Expr, Index, Shape, as_expr, identity_index, product
from torch_mlc.ir import builder, graph_builder
from torch_mlc.ir.buffers import element_bytes, tensor_type
from torch_mlc.ir.maps import apply_map
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, operations, replace
from torch_mlc.passes.matching.stored_operands import StoredOperands
from torch_mlc.passes.scheduling.matmul_schedules import FEW_SPLITS, split_k
from torch_mlc.targets.description import Target

# With a smaller K, a matmul is no more work than storing it.
_MIN_K = 8


@dataclass(frozen=True)
class FormMatmuls(TargetPass):
    """Rewrites sums of products as `mlc.matmul` of views, for a GPU.

        generic ins(%x, %w) over (n, y, x, o, r, s, c)   ->   mlc.matmul(view %x : 1 x nyx x rsc,
                                                                         view %w : 1 x o x rsc)

    An operand is stored first if it is expensive to compute, or lies badly for copying. If the
    results are too few to keep the GPU busy, K is split (split-K): its parts become a batch, and
    are added in order. A GEMV stays a reduction, which reads each element once anyway.
    """

    name = "mlc-form-matmuls"

    def run_for(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)
        former = None
        for op in operations(body(entry)) if target.is_gpu else ():
            if op.name == "linalg.generic" and (len(op.operands), len(op.results)) == (3, 1):
                former = former or _Former(module, entry, target)
                former.visit(op)


class _Former:
    def __init__(self, module: ir.Module, entry: ir.Operation, target: Target) -> None:
        self.target, self.shapes = target, Shapes(entry)
        # Matmuls can share a kernel only if they have the very same operand.
        self._operands: dict[tuple[ir.Value, Index, Shape], ir.Value] = {}
        self._stored = StoredOperands(module, self.shapes)

    def visit(self, op: ir.Operation) -> None:
        found = contraction_of(op, self.shapes)
        if found is None or not found.suits_tensor_cores:
            return
        batch, rows, columns, k = map(found.extent, range(4))
        may_be_empty = product(found.loops).low < 1
        if may_be_empty or min(rows.high, columns.high) < 2 or k.high < _MIN_K:
            return
        itemsize, sizes = element_bytes(op.operands[0].type.element_type), self.shapes.sizes
        splits, length = split_k(
            batch.hint, rows.hint, columns.hint, k.constant or 0, itemsize, self.target
        )
        k = as_expr(length) if splits > 1 else k
        with ir.InsertionPoint(op), op.location:
            operands = [self._operand(op, found, side, splits, k) for side in (M, N)]
            type_ = tensor_type((batch * splits, rows, columns), ir.F32Type.get())
            flags = {"tf32": ir.UnitAttr.get()} if found.allows_tf32 else {}
            matmul = builder.value("mlc.matmul", operands, type_, **flags)
            total = _total(op, found, matmul, splits, sizes)
        self.shapes.forget(op)
        replace(op, [total])

    def _operand(
        self, op: ir.Operation, found: Contraction, side: int, splits: int, k: Expr
    ) -> ir.Value:
        """`k` is the length of a part."""
        number, sizes = int(side == N), self.shapes.sizes
        shape = (found.extent(BATCH) * splits, found.extent(side), k)

        def unsplit(point: Index) -> Index:
            batch, line, step = point
            return batch // splits, line, batch % splits * k + step

        def index(point: Index) -> Index:
            batch, line, step = point
            place = (ZERO, line) if number else (line, ZERO)
            return apply_map(indexing_maps(op)[number], found.loop_index((batch, *place, step)))

        key = (op.operands[number], index(unsplit(identity_index(shape))), shape)
        if key in self._operands:
            return self._operands[key]
        if k * splits == found.extent(K):
            view = graph_builder.view(key[0], shape, lambda i: index(unsplit(i)), sizes)
        else:
            extents = tuple(map(found.extent, (BATCH, side, K)))
            whole = graph_builder.view(key[0], extents, index, sizes)
            view = graph_builder.view(whole, shape, unsplit, sizes, padded=True)
        self._operands[key] = self._stored.prepared(view, found.extent(M + N - side).hint)
        return self._operands[key]


def _total(
    op: ir.Operation, found: Contraction, matmul: ir.Value, splits: int, sizes: list[ir.Value]
) -> ir.Value:
    """The generic's result: its initial value and the parts, added up in its own shape."""
    axes, initial = output_axes(op.result), op.operands[2]
    shape = tuple(found.loops[axis] for axis in axes)

    def index(part: int | Expr, point: Index) -> Index:
        batch, row, column = found.matmul_index(op.result, point)
        return batch * splits + part, row, column

    if splits > FEW_SPLITS:
        whole = (*shape, as_expr(splits))
        parts = graph_builder.view(matmul, whole, lambda i: index(i[-1], i[:-1]), sizes)
        terms = [graph_builder.reduce_last("arith.addf", 0, parts, whole, sizes)]
    else:
        terms = [graph_builder.view(matmul, shape, partial(index, n), sizes) for n in range(splits)]
    terms += [] if is_zero(initial) else [initial]
    element, f32 = initial.type.element_type, matmul.type.element_type
    if len(terms) == 1 and element == f32:
        return terms[0]

    def add(*scalars: ir.Value) -> ir.Value:
        wide = [s if s.type == f32 else builder.cast("arith.extf", s, f32) for s in scalars]
        total = reduce(lambda left, right: builder.value("arith.addf", [left, right]), wide)
        return total if element == f32 else builder.cast("arith.truncf", total, element)

    return graph_builder.pointwise(terms, tensor_type(shape, element), shape, sizes, add)
