"""Builds all that attention does to its scores as one `linalg.generic`."""

import math
from collections.abc import Container, Mapping, Sequence
from functools import cache, reduce
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.mask_bounds import Guards
from torch_mlc.analysis.match_attention import Attention
from torch_mlc.analysis.scalar_trees import Term
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Expr, identity_index
from torch_mlc.ir import builder, graph_builder
from torch_mlc.ir.buffers import is_16_bit_float, tensor_type
from torch_mlc.ir.casts import cancellable, implicit_cast
from torch_mlc.ir.rewriting import users
from torch_mlc.passes.matching.attention_shape import Arrangement

# These have a faster form, which is good enough where eager rounds the result to half precision.
_APPROXIMATED = ("math.tanh", "math.exp", "arith.divf")
_MAX_FACTORS = 16


class Scores(NamedTuple):
    """An `mlc.scores`, and a factor that it still lacks."""

    value: ir.Value
    factor: float


def build_logits(
    found: Attention, arrangement: Arrangement, scores: Scores, shapes: Shapes
) -> tuple[ir.Value, float]:
    """The logits but for a positive factor, which the softmax applies at no cost, and that."""
    top, scale = unscaled(found.logit)
    if top is found.product.score:
        return scores.value, scale * scores.factor
    return build_term(top, arrangement, shapes, {found.product.score: scores}), scale


def without_factor(operand: Term) -> tuple[Term, float]:
    """Splits off the constant by which a half-precision op scales a query or a key, which would
    otherwise be stored again. The casts must be the compiler's, since a user's are kept."""
    product = operand.operands[0] if operand.name == "arith.truncf" else None
    if product and product.name in ("arith.mulf", "arith.divf"):
        wide, number = product.operands[0], product.operands[1].unrounded().number or 0
        if wide.name == "arith.extf" and cancellable() in wide.attributes.values():
            (source,) = wide.operands
            if source.type == operand.type and source.place and 1e-3 < number < 1e3:
                return source, number if product.name == "arith.mulf" else 1 / number
    return operand, 1.0


def unscaled(logit: Term) -> tuple[Term, float]:
    top, scale = _scaled(logit)
    return (top, scale) if 1e-30 < scale < 1e30 else (logit, 1.0)


class Mask(NamedTuple):
    """Where a guard is negative, `term` is `hidden`."""

    term: Term
    guards: Guards
    hidden: float


def build_term(
    top: Term,
    arrangement: Arrangement,
    shapes: Shapes,
    scores: Mapping[Term, Scores],
    mask: Mask | None = None,
) -> ir.Value:
    """In f32, for each batch, row and key. It needs the `scores` that it depends on."""
    inputs, f32 = inputs_of(top, [*scores]), ir.F32Type.get()
    lines = (arrangement.old.row, arrangement.old.key)
    tensors = {term: each.value for term, each in scores.items()}
    tensors |= {term: arrangement.view(term, lines, shapes.sizes) for term in inputs}
    queries = [each.value.owner.operands[0] for each in scores.values()]
    is_half = bool(queries) and all(is_16_bit_float(q.type.element_type) for q in queries)

    def compute(*elements: ir.Value) -> ir.Value:
        known = dict(zip(tensors, elements, strict=True))
        for term, (_, factor) in scores.items():
            if factor != 1:
                known[term] = builder.value(
                    "arith.mulf", [known[term], builder.constant(f32, factor)]
                )
        emitter = _Emitter(arrangement, known, shapes.sizes, mask, is_half)
        factors, number = _factors(top, mask, tensors) if mask else ([top], 1)
        values = [*map(emitter.emit, factors)]
        if number != 1:
            values.insert(1, builder.constant(f32, number))
        result = reduce(lambda *pair: builder.value("arith.mulf", pair), values)
        return result if result.type == f32 else _converted(result, f32)

    shape, operands = arrangement.shape, [*tensors.values()]
    return graph_builder.pointwise(operands, tensor_type(shape, f32), shape, shapes.sizes, compute)


def _factors(weight: Term, mask: Mask, leaves: Container[Term]) -> tuple[list[Term], float]:
    """A chain's weight as a product, with its constants as one. What follows from the leaves of
    the mask's term comes first, and then waits for the other scores in one register each."""
    factors, pending, number = list[Term](), [weight], 1.0
    for whole in pending:
        term, scale = _scaled(whole)
        if whole in leaves or whole is mask.term or not 1e-30 < abs(number * scale) < 1e30:
            term, scale = whole, 1
        is_open = term not in leaves and term is not mask.term and len(pending) < _MAX_FACTORS
        if is_open and term.name == "arith.mulf" and str(term.type) == "f32":
            pending += term.operands
        else:
            factors.append(term)
        number *= scale
    early = {*mask.term.walk()}
    factors.sort(key=lambda factor: any(t in leaves and t not in early for t in factor.walk()))
    return factors, number


def _converted(scalar: ir.Value, wide: ir.Type) -> ir.Value:
    name = "arith.extf" if scalar.type.width < wide.width else "arith.truncf"
    return builder.cast(name, scalar, wide)


def _scaled(term: Term) -> tuple[Term, float]:
    """Splits off the constants by which an f32 is multiplied and divided."""
    factor = 1.0
    while (term := term.unrounded()).name in ("arith.mulf", "arith.divf"):
        left, right = term.operands
        if term.name == "arith.mulf" and left.unrounded().number is not None:
            left, right = right, left
        number = right.unrounded().number
        if str(term.type) != "f32" or not number or not math.isfinite(number):
            break
        product = factor * number if term.name == "arith.mulf" else factor / number
        if not 1e-30 < abs(product) < 1e30:
            break
        term, factor = left, product
    return term, factor


def inputs_of(top: Term, scores: Sequence[Term]) -> list[Term]:
    """The largest parts that depend on no score, and are elements of tensors."""

    @cache
    def depends(term: Term) -> bool:
        return term in scores or any(map(depends, term.operands))

    found: dict[Term, None] = {}

    @cache
    def visit(term: Term) -> None:
        if term.place is not None and term.number is None and not depends(term):
            found[term] = None
        else:
            for operand in term.operands:
                visit(operand)

    visit(top)
    return list(found)


class _Emitter:
    def __init__(
        self,
        arrangement: Arrangement,
        known: dict[Term, ir.Value],
        sizes: list[ir.Value],
        mask: Mask | None,
        is_half: bool,
    ) -> None:
        self._arrangement, self._known, self._sizes, self._mask = arrangement, known, sizes, mask
        self._is_half = is_half

    def emit(self, term: Term) -> ir.Value:
        if term not in self._known:
            self._known[term] = self._build(term)
        if self._mask is None or term is not self._mask.term:
            return self._known[term]
        value, i64 = self._known[term], builder.integer_type(64)
        for guard in self._mask.guards:  # Tiling knows a mask by this form.
            place = builder.cast("arith.index_cast", self._index(guard * -1), i64)
            holds = builder.compare("slt", place, builder.constant(i64, 1))
            value = builder.select(holds, value, builder.constant(term.type, self._mask.hidden))
        return value

    def _power(self, term: Term) -> ir.Value:
        """A weight of a chain is as good as the forward pass's, and is rounded only at the end."""
        exponent = self.emit(term.operands[0])
        if term.attributes["fastmath"] != _approximate():
            return builder.value("math.exp", [exponent])
        scaling = [exponent, builder.constant(term.type, math.log2(math.e))]
        return builder.value(
            "math.exp2", [builder.value("arith.mulf", scaling)], fastmath=_approximate()
        )

    def _index(self, index: Expr) -> ir.Value:
        point = identity_index(self._arrangement.shape)
        moved = index.substitute(self._arrangement.old_axes(*point))
        return graph_builder.index_at(moved, point, self._sizes)

    def _build(self, term: Term) -> ir.Value:
        if term.number is not None:
            return builder.constant(term.type, term.number)
        if term.index is not None:
            return self._index(term.index)
        power = term.uncast()
        if self._mask and power.name == "math.exp" and term.type == power.type:
            return self._power(power) if term is power else self.emit(power)
        inner, factor = _scaled(term)
        if inner is not term:
            rest, number = self.emit(inner), builder.constant(term.type, factor)
            return rest if factor == 1 else builder.value("arith.mulf", [rest, number])
        attributes = term.attributes
        if term.name in _APPROXIMATED and _is_rounded(term):
            attributes["fastmath"] = _approximate()
        elif term.name == "math.tanh" and str(term.type) == "f32" and self._is_half:
            return _tanh(self.emit(term.operands[0]))
        return builder.value(term.name, [*map(self.emit, term.operands)], term.type, **attributes)


def _tanh(x: ir.Value) -> ir.Value:
    """Good to 15 bits near zero and to 21 elsewhere, in a third of the exact one's instructions.
    The hardware's own has 11, and a soft cap's factor would carry its error into the weights."""

    def number(value: float) -> ir.Value:
        return builder.constant(x.type, value)

    def fast(name: str, *operands: ir.Value) -> ir.Value:
        return builder.value(name, operands, fastmath=_approximate())

    power = fast("math.exp2", builder.value("arith.mulf", [x, number(2 * math.log2(math.e))]))
    inverse = fast("arith.divf", number(1), builder.value("arith.addf", [power, number(1)]))
    far = builder.value("math.fma", [inverse, number(-2), number(1)])
    is_near = builder.at_most(builder.value("math.absf", [x]), number(2**-7))
    return builder.select(is_near, x, far)


def _approximate() -> ir.Attribute:
    return ir.Attribute.parse("#arith.fastmath<afn>")


def _is_rounded(term: Term) -> bool:
    readers = users(term.place[0]) if term.place is not None else []
    return bool(readers) and all(implicit_cast(op, "arith.truncf") is not None for op in readers)
