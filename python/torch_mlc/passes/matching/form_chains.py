"""Finds attention's gradients, and whatever else multiplies matmuls that are computed again."""

import math
from dataclasses import dataclass

from torch_mlir import ir

from torch_mlc.analysis.match_chain import Chain, chains_in
from torch_mlc.analysis.memory import dense_spec
from torch_mlc.analysis.scalar_trees import Term
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import product
from torch_mlc.ir import builder, rewriting
from torch_mlc.ir.buffers import tensor_type
from torch_mlc.ir.module import entry_function
from torch_mlc.ir.passes import TargetPass
from torch_mlc.ir.rewriting import body, erase_unused
from torch_mlc.passes.matching.attention_operands import Operands, in_shape_of, visible_attr
from torch_mlc.passes.matching.attention_shape import Arrangement
from torch_mlc.passes.matching.converted_operands import ConvertedOperands
from torch_mlc.passes.matching.key_spans import KeySpans, data_mask_in
from torch_mlc.passes.matching.score_mod import Mask, build_term, inputs_of
from torch_mlc.passes.matching.stored_operands import StoredOperands
from torch_mlc.targets.description import Target

# Each of the three gradients has the mask, and as a rule so have other layers.
_SHARING_A_MASK = 6


@dataclass(frozen=True)
class FormChains(TargetPass):
    """Rewrites a contraction of a function of contractions as `mlc.chained_matmul`, for a GPU.

        %s = contraction of %q, %k {mlc.recomputed}        %s = mlc.scores(view %k, view %q)
        %p = exp(select(j <= i, %s, -inf) - %lse)     ->   %p = generic ins(%s, view %lse)
        contraction of transposed %p, %grad                mlc.chained_matmul(%p, view %grad)
                                                               {visible = j - i}

    It does so only where the inner contractions are marked `mlc.recomputed`, and are in half
    precision with a K of up to 256, or in f32 and worth splitting. Each user computes them anew, so
    none is stored. Masks bound the loop over the keys, as they do in attention.
    """

    name = "mlc-form-chains"

    def run_for(self, module: ir.Module, target: Target) -> None:
        if not target.is_gpu:
            return
        entry = entry_function(module)
        shapes, stored, converted = Shapes(entry), None, None
        for op, found in chains_in(entry, shapes):
            stored = stored or StoredOperands(module, shapes)
            converted = converted or ConvertedOperands(stored, shapes)
            with ir.InsertionPoint(op), op.location:
                result = _build(op, found, stored, converted, shapes, target)
            if result is not None:
                shapes.forget(op)
                rewriting.replace(op, [result])
        if stored:
            erase_unused(body(entry), ("linalg.generic", "mlc.view"))


def _build(
    op: ir.Operation,
    found: Chain,
    stored: StoredOperands,
    converted: ConvertedOperands,
    shapes: Shapes,
    target: Target,
) -> ir.Value | None:
    arrangement, leaves = Arrangement(found.axes, 1, 1, found.axes.sizes[2]), found.products
    operands, span = Operands(arrangement, stored, shapes), []
    split = operands.split(leaves, found.value, converted, target)
    if found.contraction.element == "f32" and split is None:
        return None
    operands.lay_out_biases(found.weight, [leaf.score for leaf in leaves])
    if found.logit and (mask := data_mask_in(found.logit, [leaf.score for leaf in leaves])):
        spans = KeySpans(mask, found.guards, arrangement, shapes)
        span = spans.build() if spans.pay(_SHARING_A_MASK, target) else []
    weight = found.weight
    if weight.name == "arith.truncf":  # The kernel rounds it anyway.
        (weight,) = weight.operands
    for term in inputs_of(weight, [leaf.score for leaf in leaves]):
        _store_statistic(term, found, stored, shapes)
    products, values = split or operands.whole(leaves, found.value)
    scores = {leaf.score: own for leaf, own in zip(leaves, products, strict=True)}
    # Gradients that share a kernel share the power, and so its mask.
    term, hidden = (found.power.operands[0], -math.inf) if found.power else (weight, 0)
    weights = build_term(weight, arrangement, shapes, scores, Mask(term, found.guards, hidden))
    type_ = tensor_type((*arrangement.shape[:2], found.axes.sizes[3]), ir.F32Type.get())
    visible = visible_attr(found.guards, arrangement)
    total = builder.value("mlc.chained_matmul", [weights, values, *span], type_, visible=visible)
    return in_shape_of(op, found.contraction, found.row_kind, arrangement, [total], shapes)


def _store_statistic(term: Term, found: Chain, stored: StoredOperands, shapes: Shapes) -> None:
    """A number that is computed for each row or key would be so again at every step."""
    assert term.place is not None
    (tensor, index), (batch, rows, keys, _) = term.place, found.axes.sizes
    shape = shapes.of(tensor)
    is_small = product(shape).hint <= (batch * max(rows, keys, key=lambda n: n.hint)).hint
    if term.op is not None and is_small and isinstance(term.type, ir.FloatType):
        term.place = stored.stored(tensor, dense_spec(shape, term.type)), index
