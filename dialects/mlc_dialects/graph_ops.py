"""Ops on whole tensors, which stand beside linalg until kernels are tiled."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from torch_mlir import ir
from torch_mlir.dialects.ext import Operand, Pure, Result

from mlc_dialects.attributes import BufferAttr
from mlc_dialects.dialect import (
    CheckedOp,
    alignment_faults,
    combine_faults,
    combiner_faults,
    element_faults,
    map_faults,
)

Tensor: TypeAlias = ir.RankedTensorType


def _shape_faults(shape: ir.AffineMap, tensor: Tensor) -> Iterator[str]:
    if len(shape.results) != tensor.rank:
        yield f"gives {len(shape.results)} sizes for a tensor of rank {tensor.rank}"
    for axis, size in enumerate(shape.results):
        if tensor.is_static_dim(axis) and str(size) != str(tensor.shape[axis]):
            yield f"gives size {size} for dimension {axis} of {tensor}"


def _buffer_faults(buffer: BufferAttr, tensor: Tensor) -> Iterator[str]:
    if buffer.shape.value.n_dims or buffer.strides.value.n_dims:
        yield "expects the buffer's maps to have no dimensions"
    yield from _shape_faults(buffer.shape.value, tensor)
    if len(buffer.strides.value.results) != tensor.rank:
        yield f"expects {tensor.rank} strides"
    yield from alignment_faults(buffer.alignment)


def _indexing_faults(op: CheckedOp, space: Tensor, indexed: Tensor) -> Iterator[str]:
    indices, value = op.indices, op.map.value
    if not indices or not isinstance(indices[0].type.element_type, ir.IntegerType):
        yield "expects at least one tensor of integer indices"
    elif indices[0].type.shape != space.shape:
        yield f"expects indices of the shape of {space}"
    if value.n_dims != space.rank + len(indices) or value.n_symbols:
        yield f"expects 'map' to have {space.rank + len(indices)} dimensions and no symbols"
    if len(value.results) != indexed.rank:
        yield f"expects 'map' to have {indexed.rank} results"
    if not all(isinstance(index, ir.AffineDimExpr) for index in value.results):
        yield "expects each result of 'map' to be one dimension"


def _product_faults(lhs: Tensor, rhs: Tensor, product: Tensor) -> Iterator[str]:
    if any(t.rank != 3 or 0 in t.shape for t in (lhs, rhs, product)):
        yield "expects shapes of rank 3 that are not empty"
    if 1 in (*product.shape[1:], lhs.shape[2]):
        yield "expects more than one row, column and step of depth"
    (batch, rows, depth), columns = lhs.shape, rhs.shape[1]
    if [rhs.shape, product.shape] != [[batch, columns, depth], [batch, rows, columns]]:
        yield "expects the shapes [b, m, k], [b, n, k] and [b, m, n]"
    if str(rhs.element_type) not in ("f16", "bf16", "f32") or str(product.element_type) != "f32":
        yield "expects operands of f16, bf16 or f32, and a result of f32"


class ViewOp(CheckedOp, name="view", traits=[Pure]):
    """`result[i] = source[map(i)]`: any transpose, reshape, slice or broadcast. It costs
    nothing, because it folds into the index maps of the kernels that use it.

    With the unit attribute `padded`, the map may leave the source, and gives zero where it does.
    Concatenation and padding are selections among such views.
    """

    source: Operand[Tensor]
    symbols: Sequence[Operand[ir.IndexType]]
    map: ir.AffineMapAttr
    shape: ir.AffineMapAttr
    view: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from element_faults(self.source, self.view)
        yield from map_faults(self, "map", self.view.type.rank, self.source.type.rank)
        yield from map_faults(self, "shape", 0)
        yield from _shape_faults(self.shape.value, self.view.type)


class GatherOp(CheckedOp, name="gather", traits=[Pure]):
    """`result[i] = source[map(i, indices[0][i], indices[1][i], ...)]`: an embedding look-up or
    any other indexing by tensors. An index outside the source is an error at run time."""

    source: Operand[Tensor]
    indices: Sequence[Operand[Tensor]]
    map: ir.AffineMapAttr
    gathered: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from element_faults(self.source, self.gathered)
        yield from _indexing_faults(self, self.gathered.type, self.source.type)


class ImplicitCastOp(CheckedOp, name="implicit_cast", traits=[Pure]):
    """A cast between a half-precision type and f32 that the compiler added in order to compute
    in f32. Unlike a cast that the user wrote, a rounding may cancel with the widening after it."""

    source: Operand[Tensor]
    cast: Result[Tensor]

    def faults(self) -> Iterator[str]:
        types = {str(self.source.type.element_type), str(self.cast.type.element_type)}
        if types not in ({"f16", "f32"}, {"bf16", "f32"}):
            yield "casts only between f32 and f16 or bf16"
        if self.source.type.shape != self.cast.type.shape:
            yield "expects one shape"


class MaterializeOp(CheckedOp, name="materialize"):
    """The source's value in a new buffer with the given strides. Results and the operands of
    library calls must be in memory. The op is not pure, so two of them never share a buffer."""

    source: Operand[Tensor]
    buffer: BufferAttr
    stored: Result[Tensor]

    def faults(self) -> Iterator[str]:
        if self.source.type != self.stored.type:
            yield "expects its result to have its operand's type"
        yield from _buffer_faults(self.buffer, self.stored.type)


class AliasOp(CheckedOp, name="alias", traits=[Pure]):
    """The memory of a tensor seen through other sizes and strides, from `offset` elements on,
    like `torch.as_strided`. This is how a library call gets a transposed weight with no copy."""

    source: Operand[Tensor]
    buffer: BufferAttr
    offset: ir.AffineMapAttr
    alias: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from element_faults(self.source, self.alias)
        yield from _buffer_faults(self.buffer, self.alias.type)
        if self.offset.value.n_dims or len(self.offset.value.results) != 1:
            yield "expects 'offset' to have no dimensions and one result"


class WriteOp(CheckedOp, name="write"):
    """Overwrites an argument, or an alias of part of one. It takes effect after every read of
    that argument, wherever it stands in the function."""

    source: Operand[Tensor]
    destination: Operand[Tensor]

    def faults(self) -> Iterator[str]:
        if self.source.type != self.destination.type:
            yield "expects its operands to have one type"


class ScatterOp(CheckedOp, name="scatter"):
    """The destination with `destination[map(i, indices[0][i], ...)]` set to `updates[i]`, or with
    `combine = "add"` increased by it. Updates of one element land in any order. An index outside
    the destination is an error at run time.

    The result takes over the destination's memory. So the destination must be an argument, an
    `mlc.materialize` or another scatter, and have no other use.
    """

    updates: Operand[Tensor]
    destination: Operand[Tensor]
    indices: Sequence[Operand[Tensor]]
    map: ir.AffineMapAttr
    combine: ir.StringAttr
    scattered: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from element_faults(self.updates, self.destination)
        yield from combine_faults(self.combine)
        if self.destination.type != self.scattered.type:
            yield "expects its result to have the destination's type"
        yield from _indexing_faults(self, self.updates.type, self.destination.type)


class MatmulOp(CheckedOp, name="matmul", traits=[Pure]):
    """`product[b, i, j]` is the sum over `k` of `lhs[b, i, k] * rhs[b, j, k]`, in f32. With the
    unit attribute `tf32`, operands of f32 may be rounded to TF32."""

    lhs: Operand[Tensor]
    rhs: Operand[Tensor]
    product: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from element_faults(self.lhs, self.rhs)
        yield from _product_faults(self.lhs.type, self.rhs.type, self.product.type)


class ScoresOp(CheckedOp, name="scores", traits=[Pure]):
    """Like `mlc.matmul`, but never stored: its one user is an `mlc.attention`, or a pointwise
    `linalg.generic` whose one user is that."""

    queries: Operand[Tensor]
    keys: Operand[Tensor]
    scores: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from element_faults(self.queries, self.keys)
        yield from _product_faults(self.queries.type, self.keys.type, self.scores.type)


class AttentionOp(CheckedOp, name="attention", traits=[Pure]):
    """`output[b, i, c]` is the mean over `j` of `values[b, c, j]`, weighted by the softmax of
    `scale * logits[b, i, j]`. Each element of `log_total` is the log of its row's sum of weights
    before they are normalised, by which attention over parts of the keys can be joined.

    A key is left out where any result of `visible(b, i, j)` is negative. A row that has no key
    above -inf gives NaN, or zeros with the unit attribute `safe`."""

    logits: Operand[Tensor]
    values: Operand[Tensor]
    scale: ir.FloatAttr
    visible: ir.AffineMapAttr
    output: Result[Tensor]
    log_total: Result[Tensor]

    def faults(self) -> Iterator[str]:
        yield from _product_faults(self.logits.type, self.values.type, self.output.type)
        if self.log_total.type != self.output.type or str(self.logits.type.element_type) != "f32":
            yield "expects logits of f32, and two results of one type"
        if self.visible.value.n_dims != 3:
            yield "expects 'visible' to have 3 dimensions"
        if not 0 < self.scale.value < float("inf"):
            yield "expects a finite scale above zero"


class ScanOp(CheckedOp, name="scan", traits=[Pure]):
    """Running totals along `axis`: each element is combined with all those before it, by the
    associative op `combiner`, such as `"arith.addf"`."""

    source: Operand[Tensor]
    axis: ir.IntegerAttr
    combiner: ir.StringAttr
    scanned: Result[Tensor]

    def faults(self) -> Iterator[str]:
        if self.source.type != self.scanned.type:
            yield "expects its result to have its operand's type"
        if not 0 <= self.axis.value < self.source.type.rank:
            yield f"has no axis {self.axis.value}"
        yield from combiner_faults(self.combiner, self.source.type.element_type)
