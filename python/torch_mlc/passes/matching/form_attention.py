"""Finds attention, however it was spelt."""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.contractions import M
from torch_mlc.analysis.match_attention import Attention, attention_of
from torch_mlc.analysis.scalar_trees import Term, Terms
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import ZERO, Index, Symbol, as_expr, identity_index
from torch_mlc.ir import builder, graph_builder, rewriting
from torch_mlc.ir.buffers import tensor_type
from torch_mlc.ir.maps import sizes_attr
from torch_mlc.ir.module import WANTS_FIXED, entry_function
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, erase_unused, operations
from torch_mlc.passes.matching.attention_shape import Arrangement, arrangement_of
from torch_mlc.passes.matching.key_spans import KeySpans, data_mask_of
from torch_mlc.passes.matching.score_mod import build_logits, without_factor
from torch_mlc.passes.matching.split_kv import merge_splits
from torch_mlc.passes.matching.stored_operands import StoredOperands
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class FormAttention(TargetPass):
    """Rewrites two contractions with a softmax between them as `mlc.attention`, for a GPU.

        %s = contraction of %q, %k                     %s = mlc.scores(view %q, view %k)
        %t = select(j <= i, tanh(%s) * 8, -inf)   ->   %t = generic ins(%s) { math.tanh }
        contraction of softmax(%t), %v                 mlc.attention(%t, view %v)
                                                           {scale = 8, visible = i - j}

    It does not if anything else uses the scores or the weights. Where the rows are too few to keep
    the GPU busy, parts of the keys become a batch, and a reduction joins them.
    A constant by which half-precision queries or keys are scaled moves to the scores.
    Where a mask of data may hide enough keys, small kernels first find the span that it leaves.
    Where the width of the heads is symbolic, it only lists those sizes in `mlc.wants_fixed`.
    """

    name = "mlc-form-attention"

    def run_for(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)
        if not target.is_gpu:
            return
        shapes, stored, wanted = Shapes(entry), None, set[int]()
        layers = None
        for op, found in _attentions(entry, shapes):
            if found.head_symbols:
                wanted |= {s.position for s in found.head_symbols if isinstance(s, Symbol)}
            else:
                stored = stored or StoredOperands(module, shapes)
                arrangement, span = arrangement_of(found, target), []
                with ir.InsertionPoint(op), op.location:
                    if mask := data_mask_of(found):
                        layers = layers or _layers_by_mask(entry, shapes)
                        spans = KeySpans(mask, found, arrangement, shapes)
                        sharing = max(layers[mask.identity], 1)
                        span = spans.build() if spans.pay(sharing, target) else []
                    result = _build(op, found, arrangement, span, stored, shapes)
                shapes.forget(op)
                rewriting.replace(op, [result])
        # The old contractions must not become matmuls, and have their operands stored.
        if stored:
            erase_unused(body(entry), ("linalg.generic", "mlc.view"))
        if wanted:
            entry.attributes[WANTS_FIXED] = builder.integers_attr(sorted(wanted))


def _attentions(entry: ir.Operation, shapes: Shapes) -> Iterator[tuple[ir.Operation, Attention]]:
    for op in operations(body(entry)):
        if (found := attention_of(op, Terms(shapes))) is not None:
            yield op, found


def _layers_by_mask(entry: ir.Operation, shapes: Shapes) -> Counter[Hashable]:
    masks = (data_mask_of(found) for _, found in _attentions(entry, shapes))
    return Counter(mask.identity for mask in masks if mask)


def _build(
    op: ir.Operation,
    found: Attention,
    arrangement: Arrangement,
    span: list[ir.Value],
    stored: StoredOperands,
    shapes: Shapes,
) -> ir.Value:
    (batch, rows, _), axes, f32 = arrangement.shape, found.axes, ir.F32Type.get()
    (query, first), (key, second) = map(without_factor, _factors(found))
    queries, all_keys, values = _operands((query, key), found, arrangement, stored, shapes)
    type_ = tensor_type(arrangement.shape, f32)
    scores = builder.value("mlc.scores", [queries, all_keys], type_)
    logits, scale = build_logits(found, arrangement, scores, first * second, shapes)
    point = identity_index(arrangement.shape)
    guards = (*found.guards, axes.sizes[2] - 1 - axes.key)
    moved = (guard.substitute(arrangement.old_axes(*point)) for guard in guards)
    attributes = {
        "scale": ir.FloatAttr.get_f64(scale),
        "visible": sizes_attr([g for g in dict.fromkeys(moved) if not g.is_nonnegative()], point),
    }
    if found.is_safe or arrangement.splits > 1:
        attributes["safe"] = ir.UnitAttr.get()
    types = [tensor_type((batch, rows, axes.sizes[3]), f32)] * 2
    attention = builder.create("mlc.attention", [logits, values, *span], types, attributes)
    return _result(op, found, arrangement, attention, shapes)


def _factors(found: Attention) -> list[Term]:
    """A product of 16-bit floats is exact in f32, so it need not be widened first."""
    factors = [found.query, found.key]
    is_widened = all(_is_widened(factor, found.value.type) for factor in factors)
    return [factor.operands[0] for factor in factors] if is_widened else factors


def _operands(
    factors: tuple[Term, Term],
    found: Attention,
    arrangement: Arrangement,
    stored: StoredOperands,
    shapes: Shapes,
) -> list[ir.Value]:
    """The queries, the keys, and the values by column and key, all of one element type."""
    axes, (_, rows, keys) = found.axes, arrangement.shape
    lines = (axes.row, found.feature), (axes.key, found.feature), (axes.key, axes.column)
    pairs = zip((*factors, found.value), lines, strict=True)
    views = [arrangement.view(term, own, shapes.sizes) for term, own in pairs]
    if len({view.type.element_type for view in views}) > 1:
        views = [_cast(view, "arith.extf", ir.F32Type.get(), shapes) for view in views]
    *others, values = map(stored.prepared, views, (keys.hint, rows.hint, rows.hint))
    batch, length, columns = shapes.of(values)
    transposed = graph_builder.view(
        values, (batch, columns, length), lambda i: (i[0], i[2], i[1]), shapes.sizes
    )
    return [*others, transposed]


def _is_widened(term: Term, narrow: ir.Type) -> bool:
    source = term.operands[0] if term.name == "arith.extf" else None
    return source is not None and source.type == narrow and source.place is not None


def _cast(tensor: ir.Value, name: str, element: ir.Type, shapes: Shapes) -> ir.Value:
    if tensor.type.element_type == element:
        return tensor
    type_, shape = builder.with_element(tensor.type, element), shapes.of(tensor)
    return graph_builder.pointwise(
        [tensor], type_, shape, shapes.sizes, lambda x: builder.cast(name, x, element)
    )


def _result(
    op: ir.Operation,
    found: Attention,
    arrangement: Arrangement,
    attention: ir.Operation,
    shapes: Shapes,
) -> ir.Value:
    """In the shape and the element type of the contraction's."""
    shape, splits = shapes.of(op.result), arrangement.splits

    def place(point: Index) -> Index:
        batch, *lines = found.contraction.matmul_index(op.result, point[: len(shape)])
        row, column = lines if found.row_kind == M else lines[::-1]
        return *arrangement.new_place(batch, row, point[-1] if splits > 1 else ZERO), column

    if splits == 1:
        total = graph_builder.view(attention.results[0], shape, place, shapes.sizes)
    else:
        outputs, lses = (
            graph_builder.view(result, (*shape, as_expr(splits)), place, shapes.sizes)
            for result in attention.results
        )
        total = merge_splits(outputs, lses, found.is_safe, shapes)
    return _cast(total, "arith.truncf", op.result.type.element_type, shapes)
