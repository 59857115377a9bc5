"""Which keys a mask hides, as far as their positions show it."""

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.analysis.scalar_trees import Term
from torch_mlc.analysis.shapes import INDEX_ARITHMETIC
from torch_mlc.indexing import Expr, as_expr

Guards = tuple[Expr, ...]
_Test = Callable[[float], bool]

# The search branches at each select, and real masks have only a few ops.
_DEEPEST = 24


class Region(NamedTuple):
    """A condition holds only where no guard is negative, and if `is_exact`, everywhere there."""

    guards: Guards = ()
    is_exact: bool = True

    def __and__(self, other: "Region") -> "Region":
        if _NOWHERE in (self, other):
            return _NOWHERE
        guards = tuple(dict.fromkeys(self.guards + other.guards))
        return Region(guards, self.is_exact and other.is_exact)

    def __or__(self, other: "Region") -> "Region":
        if _NOWHERE in (self, other):
            return other if self == _NOWHERE else self
        return _EVERYWHERE if _EVERYWHERE in (self, other) else _UNKNOWN


_EVERYWHERE, _NOWHERE, _UNKNOWN = Region(), Region((as_expr(-1),)), Region((), False)


def without_masks(logit: Term, hidden: float, depth: int = _DEEPEST) -> tuple[Term, Guards]:
    """Guards outside which the logit is `hidden` or less, and a term that equals it inside."""
    term = logit.unrounded()
    if not depth or term.name not in ("arith.select", "arith.addf", "arith.mulf", "arith.divf"):
        return logit, ()

    def inner(operand: Term) -> tuple[Term, Guards]:
        return without_masks(operand, hidden, depth - 1)

    if term.name == "arith.select":
        condition, *branches = term.operands
        for side, (kept, other) in enumerate((branches, branches[::-1])):
            if _where(other, lambda n: not n <= hidden) == _NOWHERE:
                shown = _where(condition, operator.not_ if side else bool)
                branches[side], guards = inner(kept)
                rest = branches[side] if shown.is_exact else term.of(condition, *branches)
                return rest, shown.guards + guards
        return logit, ()
    left, right = term.operands
    if term.name == "arith.addf":
        for kept, mask in ((left, right), (right, left)):
            shown = _where(mask, lambda n: not n <= hidden)
            if shown.is_exact and _where(mask, lambda n: n == 0 or n <= hidden) == _EVERYWHERE:
                rest, guards = inner(kept)
                return rest, shown.guards + guards
        (left, first), (right, second) = inner(left), inner(right)
        return term.of(left, right), first + second
    # No sensible factor brings the least float up to where it would count.
    if 1e-10 < (right.uncast().number or 0) < 1e10:
        left, guards = inner(left)
        return term.of(left, right), guards
    return logit, ()


def guards_of(condition: Term, wanted: bool) -> Guards:
    """The condition has the wanted value only where none is negative."""
    return _where(condition, bool if wanted else operator.not_).guards


def within(logit: Term, guards: Guards) -> Term:
    """Without the tests of positions that the guards settle. Of a causal mask with padding, that
    leaves a flag for each key."""

    @cache
    def rebuilt(term: Term) -> Term:
        for truth in (True, False) if term.name == "arith.cmpi" else ():
            region = _comparison(term, truth)
            if region is not None and region.is_exact and {*region.guards} <= {*guards}:
                return Term(term.type, number=float(truth))
        operands = [*map(rebuilt, term.operands)]
        if term.name == "arith.select" and operands[0].number is not None:
            return operands[1 if operands[0].number else 2]
        if str(term.type) == "i1" and term.name in ("arith.andi", "arith.ori"):
            for known, other in (operands, operands[::-1]):
                if known.number is not None:
                    return other if bool(known.number) == (term.name == "arith.andi") else known
        return term.of(*operands)

    return rebuilt(logit)


def _where(term: Term, test: _Test, depth: int = _DEEPEST) -> Region:
    """Where the term's value passes the test."""
    if term.number is not None:
        return _EVERYWHERE if test(term.number) else _NOWHERE
    is_flag = str(term.type) == "i1"
    if is_flag and test(1) == test(0):
        return _EVERYWHERE if test(1) else _NOWHERE
    if not depth or term.op is None:
        return _UNKNOWN

    def inner(operand: Term, other_test: _Test = test) -> Region:
        return _where(operand, other_test, depth - 1)

    if term.name == "arith.select":
        condition, chosen, other = term.operands
        first, second = inner(chosen), inner(other)
        if first == second == _EVERYWHERE:
            return _EVERYWHERE
        return (inner(condition, bool) & first) | (inner(condition, operator.not_) & second)
    if is_flag and term.name in ("arith.andi", "arith.ori"):
        needs_both = (term.name == "arith.andi") == test(1)
        return reduce(operator.and_ if needs_both else operator.or_, map(inner, term.operands))
    if term.name == "arith.cmpi" and (region := _comparison(term, test(1))) is not None:
        return region
    numbers = [_constant(operand) for operand in term.operands]
    if numbers.count(None) != 1 or (evaluate := _function(term)) is None:
        return _UNKNOWN
    return inner(
        term.operands[numbers.index(None)],
        lambda n: test(evaluate(*(n if known is None else known for known in numbers))),
    )


def _comparison(term: Term, wanted: bool) -> Region | None:
    if term.operands[0].name == "arith.select":
        return _distance_test(term, wanted)
    left, right = map(_position, term.operands)
    if left is None or right is None:
        return None
    return _ordered(left, right, term.predicate, wanted)


def _distance_test(term: Term, wanted: bool) -> Region | None:
    """`abs(x) <= limit` is a window on both sides."""
    is_negative, *sides = term.operands[0].operands
    negated, gap, limit = map(_position, (*sides, term.operands[1]))
    if gap is None or limit is None or negated != gap * -1:
        return None
    if _where(is_negative, bool) != Region((gap * -1 - 1,)):
        return None
    if not 2 <= term.predicate < len(_INTEGER_TESTS):
        return None
    if _INTEGER_TESTS[term.predicate](1, 0) == wanted:
        return None
    first, second = (_ordered(side, limit, term.predicate, wanted) for side in (gap, gap * -1))
    return first and second and first & second


def _ordered(left: Expr, right: Expr, predicate: int, wanted: bool) -> Region | None:
    gap = right - left
    if predicate >= len(_INTEGER_TESTS) and min(left.low, right.low) < 0:
        return None
    test = _INTEGER_TESTS[predicate if predicate < len(_INTEGER_TESTS) else predicate - 4]
    below, equal, above = (test(n, 0) == wanted for n in (-1, 0, 1))
    if below and above:
        return _UNKNOWN
    limits = [] if above else [gap - (not equal)]
    limits += [] if below else [gap * -1 - (not equal)]
    if any(limit.high < 0 for limit in limits):
        return _NOWHERE
    return Region(tuple(limit for limit in limits if not limit.is_nonnegative()))


def _position(term: Term, depth: int = _DEEPEST) -> Expr | None:
    """An integer as an expression of the indices, provided that it cannot wrap around."""
    if term.index is not None:
        return term.index
    if not isinstance(term.type, ir.IntegerType) or term.type.width == 1:
        return None
    if term.number is not None:
        return as_expr(int(term.number))
    if not depth or term.name not in (*INDEX_ARITHMETIC, *_INTEGER_CASTS):
        return None
    parts = [_position(operand, depth - 1) for operand in term.operands]
    if len(known := [part for part in parts if part is not None]) < len(parts):
        return None
    found = known[0] if term.name in _INTEGER_CASTS else INDEX_ARITHMETIC[term.name](*known)
    limit = 1 << min(term.type.width - 1, 40)
    # An affine map can hold no product of two indices.
    is_affine = all(sum(not as_expr(a).is_size for a in monomial) < 2 for monomial in found.terms)
    return found if is_affine and -limit <= found.low <= found.high < limit else None


def _constant(term: Term) -> float | None:
    if term.name in _CASTS and (number := _constant(term.operands[0])) is not None:
        return _rounded(term.type, number)
    return term.number


def _function(term: Term) -> Callable[..., float] | None:
    """What the op does to numbers."""
    if term.name == "arith.cmpi" and term.predicate < 2:
        return _INTEGER_TESTS[term.predicate]
    if term.name == "arith.cmpf":
        return _FLOAT_TESTS.get(term.predicate)
    if term.name == "arith.xori" and str(term.type) == "i1":
        return lambda left, right: bool(left) != bool(right)
    is_flag = str(term.operands[0].type) == "i1"
    if term.name in _CASTS or (term.name in ("arith.extui", "arith.uitofp") and is_flag):
        return lambda number: _rounded(term.type, number)
    if (function := _FLOAT_OPS.get(term.name)) is not None:
        return lambda *numbers: _rounded(term.type, function(*numbers))
    return None


def _rounded(type_: ir.Type, number: float) -> float:
    is_float = isinstance(type_, ir.FloatType)
    return ir.FloatAttr.get(type_, float(number)).value if is_float else number


_INTEGER_TESTS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_FLOAT_TESTS = {1: operator.eq, 2: operator.gt, 4: operator.lt, 13: operator.ne}
_FLOAT_OPS = {"arith.addf": operator.add, "arith.subf": operator.sub, "arith.mulf": operator.mul}
_CASTS = ("arith.extf", "arith.truncf")
_INTEGER_CASTS = ("arith.index_cast", "arith.extsi", "arith.trunci")
