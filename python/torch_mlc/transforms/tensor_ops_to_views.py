"""Rewrites upstream's tensor ops in the few terms that fusion knows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    ONE,
    ZERO,
    Expr,
    Index,
    Shape,
    delinearize,
    dense_strides,
    linearize,
    product,
)
from torch_mlc.ir import builder, graph_builder
from torch_mlc.ir.buffers import tensor_type
from torch_mlc.ir.locations import error_at
from torch_mlc.ir.module import entry_function, size_arguments
from torch_mlc.ir.passes import Pass
from torch_mlc.ir.rewriting import body, integers, operations, producer, replace, terminator


@dataclass(frozen=True)
class TensorOpsToViews(Pass):
    """Rewrites reshapes, slices, pads and concatenations as `mlc.view`, and selections of them.

        tensor.extract_slice %x[2] [4] [3]   ->   mlc.view(%x) {map = (d0) -> (d0 * 3 + 2)}

    It also resolves `tensor.dim`, and expands `linalg.softmax`.
    """

    name = "mlc-tensor-ops-to-views"

    def run(self, module: ir.Module) -> None:
        entry = entry_function(module)
        rewriter = _Rewriter(Shapes(entry), size_arguments(entry))
        for op in operations(body(entry)):
            if rule := _RULES.get(op.name):
                with ir.InsertionPoint(op), op.location:
                    new = rule(rewriter, op)
                rewriter.shapes.forget(op)
                replace(op, [new])


@dataclass
class _Rewriter:
    shapes: Shapes
    sizes: Sequence[ir.Value]

    def _view(
        self, op: ir.Operation, shape: Shape, index: Callable[[Index], Sequence[Expr]]
    ) -> ir.Value:
        return graph_builder.view(op.operands[0], shape, index, self.sizes, type_=op.result.type)

    def _reshape(self, op: ir.Operation, shape: Shape) -> ir.Value:
        old = self.shapes.of(op.operands[0])
        return self._view(op, shape, lambda i: delinearize(linearize(i, dense_strides(shape)), old))

    def dim(self, op: ir.Operation) -> ir.Value:
        return graph_builder.size_value(self.shapes.size(op.result), self.sizes)

    def cast(self, op: ir.Operation) -> ir.Value:
        shape, type_ = self.shapes.of(op.operands[0]), op.result.type
        if not isinstance(type_, ir.RankedTensorType) or any(
            not type_.is_dynamic_dim(i) and size != type_.shape[i] for i, size in enumerate(shape)
        ):
            raise error_at(op, f"a cast to {type_} is not supported: it cannot be proved to hold")
        return self._view(op, shape, lambda index: index)

    def collapse(self, op: ir.Operation) -> ir.Value:
        old = self.shapes.of(op.operands[0])
        groups = [integers(group) for group in op.attributes["reassociation"]]
        return self._reshape(op, tuple(product(old[axis] for axis in group) for group in groups))

    def expand(self, op: ir.Operation) -> ir.Value:
        static = list(op.attributes["static_output_shape"])
        return self._reshape(op, self.shapes.mixed(static, list(op.operands)[1:]))

    def reshape(self, op: ir.Operation) -> ir.Value:
        return self._reshape(op, self.shapes.of(op.result))

    def _slice(self, op: ir.Operation) -> tuple[Shape, Shape, Shape]:
        view = op.opview
        offsets, sizes, steps = (
            self.shapes.mixed(list(op.attributes[f"static_{name}"]), list(getattr(view, name)))
            for name in ("offsets", "sizes", "strides")
        )
        if any(step.low < 1 for step in steps):
            raise error_at(op, "a slice's strides must be positive")
        return offsets, sizes, steps

    def extract_slice(self, op: ir.Operation) -> ir.Value:
        offsets, sizes, steps = self._slice(op)
        kept = _kept_axes(sizes, op.result.type)

        def index(dims: Index) -> list[Expr]:
            moved = dict(zip(kept, dims, strict=True))
            return [offsets[a] + moved.get(a, ZERO) * steps[a] for a in range(len(sizes))]

        return self._view(op, tuple(sizes[axis] for axis in kept), index)

    def insert_slice(self, op: ir.Operation) -> ir.Value:
        offsets, sizes, steps = self._slice(op)
        part, whole = op.operands[0], op.operands[1]
        if len(sizes) != part.type.rank:
            kept = _kept_axes(sizes, part.type)
            part = graph_builder.view(part, sizes, lambda i: [i[a] for a in kept], self.sizes)
        return self._overlay(part, whole, offsets, steps)

    def pad(self, op: ir.Operation) -> ir.Value:
        fill = terminator(body(op)).operands[0]
        source = producer(fill)
        if source is None or source.parent == op:
            raise error_at(op, "a pad's value must not depend on the position")
        low = self.shapes.mixed(list(op.attributes["static_low"]), list(op.opview.low))
        high = self.shapes.mixed(list(op.attributes["static_high"]), list(op.opview.high))
        old = self.shapes.of(op.operands[0])
        shape = tuple(a + b + c for a, b, c in zip(low, old, high, strict=True))
        whole = graph_builder.pointwise([], op.result.type, shape, self.sizes, lambda: fill)
        return self._overlay(op.operands[0], whole, low, (ONE,) * len(low))

    def concat(self, op: ir.Operation) -> ir.Value:
        axis, parts = op.attributes["dim"].value, [self.shapes.of(v) for v in op.operands]
        shape = (*parts[0][:axis], sum((p[axis] for p in parts), ZERO), *parts[0][axis + 1 :])
        zero = builder.constant(op.result.type.element_type, 0)
        whole = graph_builder.pointwise([], op.result.type, shape, self.sizes, lambda: zero)
        offsets = [ZERO] * len(shape)
        for part, sizes in zip(op.operands, parts, strict=True):
            if any(sizes[i] != shape[i] for i in range(len(shape)) if i != axis):
                raise error_at(op, "the operands' sizes cannot be proved to match")
            whole = self._overlay(part, whole, tuple(offsets), (ONE,) * len(shape))
            offsets[axis] += sizes[axis]
        return whole

    def _overlay(self, part: ir.Value, whole: ir.Value, offsets: Shape, steps: Shape) -> ir.Value:
        shape, inner = self.shapes.of(whole), self.shapes.of(part)
        flag = builder.integer_type(1)
        true = builder.constant(flag, 1)
        # One more axis, of size one, which positions between the steps fall outside.
        ones = graph_builder.pointwise(
            [], tensor_type((*inner, ONE), flag), (*inner, ONE), self.sizes, lambda: true
        )

        def index(dims: Index) -> list[Expr]:
            return [(d - o) // s for d, o, s in zip(dims, offsets, steps, strict=True)]

        def mask_index(dims: Index) -> list[Expr]:
            between = sum(((d - o) % s for d, o, s in zip(dims, offsets, steps, strict=True)), ZERO)
            return [*index(dims), between]

        inside = graph_builder.view(ones, shape, mask_index, self.sizes, padded=True)
        moved = graph_builder.view(part, shape, index, self.sizes, padded=True)
        inputs = [inside, moved, whole]
        return graph_builder.pointwise(inputs, whole.type, shape, self.sizes, builder.select)

    def splat(self, op: ir.Operation) -> ir.Value:
        scalar, *dynamic = op.operands
        shape = self.shapes.mixed(op.result.type.shape, dynamic)
        return graph_builder.pointwise([], op.result.type, shape, self.sizes, lambda: scalar)

    def softmax(self, op: ir.Operation) -> ir.Value:
        source, axis = op.operands[0], op.attributes["dimension"].value
        shape, element = self.shapes.of(source), source.type.element_type
        rows = (*shape[:axis], *shape[axis + 1 :])

        def combine(name: str, tensor: ir.Value, start: float) -> ir.Value:
            scalar, type_ = builder.constant(element, start), tensor_type(rows, element)
            initial = graph_builder.pointwise([], type_, rows, self.sizes, lambda: scalar)
            whole = ir.AffineMap.get_identity(len(shape))
            kept = whole.get_submap([i for i in range(len(shape)) if i != axis])
            reduction, block = builder.generic([tensor], [initial], [whole, kept], [axis])
            with ir.InsertionPoint(block):
                builder.create("linalg.yield", [builder.value(name, list(block.arguments))])
            return graph_builder.view(
                reduction.result, shape, lambda i: i[:axis] + i[axis + 1 :], self.sizes
            )

        def apply(name: str, *tensors: ir.Value) -> ir.Value:
            return graph_builder.pointwise(
                tensors, op.result.type, shape, self.sizes, lambda *x: builder.value(name, x)
            )

        largest = combine("arith.maximumf", source, float("-inf"))
        powers = apply("math.exp", apply("arith.subf", source, largest))
        return apply("arith.divf", powers, combine("arith.addf", powers, 0))


def _kept_axes(sizes: Shape, reduced: ir.RankedTensorType) -> list[int]:
    """The axes of a slice that remain when it drops some of size one."""
    kept: list[int] = []
    for axis, size in enumerate(sizes):
        if len(kept) < reduced.rank and (size != 1 or reduced.shape[len(kept)] == 1):
            kept.append(axis)
    return kept


_RULES: dict[str, Callable[[_Rewriter, ir.Operation], ir.Value]] = {
    "linalg.softmax": _Rewriter.softmax,
    "tensor.cast": _Rewriter.cast,
    "tensor.collapse_shape": _Rewriter.collapse,
    "tensor.concat": _Rewriter.concat,
    "tensor.dim": _Rewriter.dim,
    "tensor.expand_shape": _Rewriter.expand,
    "tensor.extract_slice": _Rewriter.extract_slice,
    "tensor.insert_slice": _Rewriter.insert_slice,
    "tensor.pad": _Rewriter.pad,
    "tensor.reshape": _Rewriter.reshape,
    "tensor.splat": _Rewriter.splat,
}
