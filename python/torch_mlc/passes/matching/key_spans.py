"""Finds, when a graph runs, the span of keys that a mask of data leaves to each group of rows.

Attention skips the keys outside it: padding at either end, and what a causal, sliding or
block-diagonal mask hides. Layers that share a mask share the small kernels that find its spans.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.accesses import SPAN_ROWS
from torch_mlc.analysis.mask_bounds import Guards
from torch_mlc.analysis.match_attention import FAR_BELOW, Attention, is_bounded
from torch_mlc.analysis.scalar_trees import Term
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import (
    ONE,
    ZERO,
    Expr,
    Index,
    Shape,
    as_expr,
    identity_index,
    product,
    variable,
)
from torch_mlc.ir import builder, graph_builder
from torch_mlc.ir.buffers import tensor_type
from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import produced_by
from torch_mlc.passes.matching.attention_shape import Arrangement
from torch_mlc.passes.matching.score_mod import build_term, inputs_of, unscaled
from torch_mlc.targets.description import Target

# Fewer keys are hardly more than a step.
_MIN_KEYS = 256
# Finding spans is worth a launch for so many scores on each SM, and a read of the mask for so many
# scores that each of its elements serves.
_MIN_SCORES, _MIN_REUSE = 1 << 17, 8
_TILE_ROWS, _MAX_HEADS = 64, 256
# A key with a greater bias outweighs one at the least float, even if it is summed in f16.
_LIT = -1e4


class DataMask(NamedTuple):
    """`bias` is what the logit would be if the score were zero. If it `dims`, the least float
    hides a key too, but only in a row that sees another."""

    bias: Term
    dims: bool
    identity: Hashable
    """The same for each layer that has this mask."""


def data_mask_of(found: Attention) -> DataMask | None:
    """None unless it may hide a key, which a bias that is computed from weights never does."""
    return data_mask_in(unscaled(found.logit)[0], [found.product.score], is_softmax=True)


def data_mask_in(logit: Term, scores: Sequence[Term], is_softmax: bool = False) -> DataMask | None:
    rest, bias = _split(logit, scores)
    inputs = inputs_of(bias, scores)
    hiding = {term.number for term in bias.walk() if _is_hidden(term)}
    is_given = any(_is_float_argument(term.uncast()) for term in inputs)
    if not is_given and not (hiding if is_softmax else -math.inf in hiding):
        return None
    dims = is_softmax and (is_given or hiding != {-math.inf}) and is_bounded(rest, scores[0])
    return DataMask(bias, dims, tuple(_unstored(t.place[0]) for t in inputs if t.place))


def _unstored(tensor: ir.Value) -> ir.Value:
    """The first layer to be built may have stored a part of the mask."""
    op = produced_by(tensor, "mlc.materialize")
    return tensor if op is None else named(op).source


def _split(term: Term, scores: Sequence[Term]) -> tuple[Term, Term]:
    """What is left of a logit under its biases and masks, and the logit with zero for that."""
    uses = [operand for operand in term.operands if any(t in scores for t in operand.walk())]
    is_mask = term.name == "arith.select" and any(map(_is_hidden, term.operands[1:]))
    is_plain = term.name in ("arith.addf", "arith.extf", "arith.truncf")
    if len(uses) != 1 or not (is_plain or (is_mask and uses[0] is not term.operands[0])):
        return term, Term(term.type, number=0.0)
    rest, bias = _split(uses[0], scores)
    return rest, term.of(*(bias if each is uses[0] else each for each in term.operands))


def _is_hidden(term: Term) -> bool:
    number = term.uncast().number
    return isinstance(term.type, ir.FloatType) and number is not None and number <= FAR_BELOW


def _is_float_argument(term: Term) -> bool:
    is_argument = term.place is not None and isinstance(term.place[0], ir.BlockArgument)
    return is_argument and isinstance(term.type, ir.FloatType)


class KeySpans:
    """Neighbours in the batch that have one mask, such as the heads, are taken once."""

    def __init__(
        self, mask: DataMask, guards: Guards, arrangement: Arrangement, shapes: Shapes
    ) -> None:
        self._mask, self._arrangement, self._shapes = mask, arrangement, shapes
        self._guards = (*guards, arrangement.old.sizes[2] - 1 - arrangement.old.key) * mask.dims
        self._indices = [*self._guards]
        for leaf in (term for term in mask.bias.walk() if term.op is None and term.number is None):
            self._indices += leaf.place[1] if leaf.place else filter(None, [leaf.index])
        batch, rows, keys = arrangement.shape
        problems, (_, row, key) = batch // arrangement.splits, identity_index(arrangement.shape)
        counts = (n for n in range(_MAX_HEADS, 0, -1) if problems.is_multiple_of(n))
        self._sharing = next(filter(self._is_shared_by, (problems, *map(as_expr, counts))))
        by_row = self._depends_on(row, (variable("any", batch), row, key))
        self._shape = problems // self._sharing * arrangement.splits, rows if by_row else ONE, keys

    def pay(self, layers: int, target: Target) -> bool:
        batch, rows, keys = (size.hint for size in self._arrangement.shape)
        scores = layers * batch * max(rows, _TILE_ROWS) * keys
        least = max(_MIN_SCORES * target.processors, _MIN_REUSE * product(self._shape).hint)
        return keys >= _MIN_KEYS and scores >= least and self._shape[2].high < 1 << 31

    def build(self) -> list[ir.Value]:
        """The operands `first` and `stop` of `mlc.attention`."""
        keys, i32, is_shown = self._shape[2], builder.integer_type(32), self._shown()
        key, splits = identity_index(self._shape)[2], self._arrangement.splits

        def number(index: Expr, shape: Shape) -> ir.Value:
            return builder.cast("arith.index_cast", self._index(index, identity_index(shape)), i32)

        def by_group(distance: Expr) -> ir.Value:
            """For the keys that each group of rows sees, along the last axis. Others give zero."""

            def if_shown(flag: ir.Value) -> ir.Value:
                return builder.select(flag, number(distance, self._shape), builder.constant(i32, 0))

            each = self._each(if_shown, [is_shown], i32)
            return each if self._shape[1] == 1 else self._grouped(self._reduced("max", 0, each))

        def spread(i: Index) -> Index:
            batch = i[0] // splits // self._sharing * splits + i[0] % splits
            return batch, i[1] if self._shape[1] != 1 else ZERO

        from_end = by_group(keys - key)
        shape, (batch, rows, _) = self._shapes.of(from_end), self._arrangement.shape
        firsts = self._each(
            lambda n: builder.value("arith.subi", [number(keys, shape), n]), [from_end], i32
        )
        ends = self._reduced("min", keys.high, firsts), self._reduced("max", 0, by_group(key + 1))
        return [self._view(end, (batch, rows.ceil_div(SPAN_ROWS)), spread) for end in ends]

    def _shown(self) -> ir.Value:
        flag, f32, splits = builder.integer_type(1), ir.F32Type.get(), self._arrangement.splits
        whole = build_term(self._mask.bias, self._arrangement, self._shapes, {})

        def place(i: Index) -> Index:
            return i[0] // splits * self._sharing * splits + i[0] % splits, *i[1:]

        def is_above(number: ir.Value, floor: ir.Value) -> ir.Value:
            true = builder.constant(flag, 1)
            return builder.value("arith.xori", [builder.at_most(number, floor), true])

        bias, point = self._view(whole, self._shape, place), identity_index(self._shape)
        if not self._mask.dims:
            return self._each(lambda b: is_above(b, builder.constant(f32, -math.inf)), [bias], flag)

        def within_guards(bias: ir.Value) -> ir.Value:
            for guard in self._guards:
                moved = guard.substitute(self._arrangement.old_axes(*place(point)))
                holds = builder.compare("sge", *(self._index(n, point) for n in (moved, ZERO)))
                bias = builder.select(holds, bias, builder.constant(f32, -math.inf))
            return bias

        def is_shown(bias: ir.Value, row_max: ir.Value) -> ir.Value:
            lit, *floors = (builder.constant(f32, n) for n in (_LIT, -math.inf, FAR_BELOW))
            return is_above(bias, builder.select(builder.at_most(row_max, lit), *floors))

        seen, sizes = self._each(within_guards, [bias], f32), self._shapes.sizes
        row_max = graph_builder.reduce_last("arith.maximumf", -math.inf, seen, self._shape, sizes)
        return self._each(is_shown, [bias, self._view(row_max, self._shape, lambda i: i[:2])], flag)

    def _is_shared_by(self, count: Expr) -> bool:
        (batch, _, _), splits = self._arrangement.shape, self._arrangement.splits
        member, (_, row, key) = variable("member", count), identity_index(self._arrangement.shape)
        problem = variable("group", batch // splits // count) * count + member
        return not self._depends_on(
            member, (problem * splits + variable("split", splits), row, key)
        )

    def _depends_on(self, axis: Expr, point: Index) -> bool:
        old = self._arrangement.old_axes(*point)
        return any(index.substitute(old).depends_on(axis) for index in self._indices)

    def _grouped(self, by_row: ir.Value) -> ir.Value:
        batch, rows = self._shapes.of(by_row)
        shape = batch, rows.ceil_div(SPAN_ROWS), as_expr(min(SPAN_ROWS, rows.high))
        return graph_builder.view(
            by_row,
            shape,
            lambda i: (i[0], i[1] * SPAN_ROWS + i[2]),
            self._shapes.sizes,
            padded=True,
        )

    def _reduced(self, extreme: str, start: int, terms: ir.Value) -> ir.Value:
        shape, sizes = self._shapes.of(terms), self._shapes.sizes
        return graph_builder.reduce_last(f"arith.{extreme}si", start, terms, shape, sizes)

    def _index(self, index: Expr, point: Index) -> ir.Value:
        return graph_builder.index_at(index, point, self._shapes.sizes)

    def _view(self, tensor: ir.Value, shape: Shape, index: Callable[[Index], Index]) -> ir.Value:
        return graph_builder.view(tensor, shape, index, self._shapes.sizes)

    def _each(
        self, compute: Callable[..., ir.Value], inputs: list[ir.Value], element: ir.Type
    ) -> ir.Value:
        shape = self._shapes.of(inputs[0])
        type_ = tensor_type(shape, element)
        return graph_builder.pointwise(inputs, type_, shape, self._shapes.sizes, compute)
