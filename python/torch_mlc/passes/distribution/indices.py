"""Index expressions as one thread's integer arithmetic, in 32 bits wherever the range allows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

from torch_mlir import ir

from torch_mlc.errors import CompileError
from torch_mlc.indexing import Atom, Expr, FloorDiv, Mod, as_expr
from torch_mlc.ir import builder
from torch_mlc.ir.index_arithmetic import divide


class Indices:
    def __init__(self) -> None:
        self._variables: dict[Atom, ir.Value] = {}
        self._known: dict[tuple[Expr, int], ir.Value] = {}

    def define(self, variable: Expr, value: ir.Value) -> None:
        """Says which `index` value a variable or symbol has."""
        self._variables.update(dict.fromkeys(variable.leaves, value))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets afterwards the values that are made in a nested region."""
        saved = dict(self._known)
        yield
        self._known = saved

    def integer(self, expr: Expr, width: int) -> ir.Value:
        key = (expr, width)
        if key not in self._known:
            self._known[key] = self._build(expr, width)
        return self._known[key]

    def index(self, expr: Expr) -> ir.Value:
        """The constant is added last and in 64 bits, so it becomes part of the instruction."""
        index, shift = ir.IndexType.get(), expr.terms.get((), 0)
        if expr.constant is not None:
            return builder.constant(index, shift)
        rest = expr - shift
        base = builder.cast("arith.index_cast", self.integer(rest, bits_of(rest)), index)
        return (
            builder.value("arith.addi", [base, builder.constant(index, shift)]) if shift else base
        )

    def holds(self, guards: Sequence[Expr]) -> ir.Value:
        """Whether no guard is negative."""
        tests = []
        for guard in guards:
            limit, width = guard.terms.get((), 0), bits_of(guard)
            sides = (self.integer(limit - guard, width), self.integer(as_expr(limit), width))
            tests.append(builder.compare("sle", *sides))
        if not tests:
            return builder.constant(self._type(1), 1)
        return reduce(lambda left, right: builder.value("arith.andi", [left, right]), tests)

    def _type(self, width: int) -> ir.Type:
        return builder.integer_type(width)

    def _build(self, expr: Expr, width: int) -> ir.Value:
        type_, needed = builder.integer_type(width), bits_of(expr)
        if expr.constant is not None:
            return builder.constant(self._type(width), expr.constant)
        if needed != width:
            resize = "arith.extsi" if needed < width else "arith.trunci"
            return builder.cast(resize, self.integer(expr, needed), type_)
        # Splitting off the last term lets expressions that differ in it share the rest.
        monomial, factor = max(expr.terms.items(), key=lambda term: (not term[0], term))
        last = Expr({monomial: factor})
        if len(expr.terms) > 1:
            return self._combine("arith.addi", expr - last, last, width)
        if factor != 1 or len(monomial) > 1:
            return self._combine(
                "arith.muli", as_expr(monomial[0]), Expr({monomial[1:]: factor}), width
            )
        (atom,) = monomial
        if not isinstance(atom, FloorDiv | Mod):
            return builder.cast("arith.index_cast", self._variables[atom], type_)
        inner = max(bits_of(atom.dividend), bits_of(atom.divisor))
        result = divide(atom, self.integer(atom.dividend, inner), self.integer(atom.divisor, inner))
        return result if inner == width else builder.cast("arith.trunci", result, type_)

    def _combine(self, name: str, left: Expr, right: Expr, width: int) -> ir.Value:
        return builder.value(name, [self.integer(left, width), self.integer(right, width)])


def bits_of(expr: Expr) -> int:
    """The bits that hold the value and every partial sum."""
    # Where a size has no bound, the magnitude is far above any value that a real tensor gives.
    if expr.magnitude >= 1 << 63 and all(leaf.high < 1 << 32 for leaf in expr.leaves):
        raise CompileError("an index of this kernel could overflow 64 bits")
    return 32 if expr.magnitude < 1 << 31 else 64


def coarsest(guard: Expr) -> Expr:
    """The same test, written alike for all lanes that cannot differ in it: `8 * x + 3 >= 0` holds
    where `8 * x >= 0` does."""
    step = math.gcd(*(factor for monomial, factor in guard.terms.items() if monomial))
    return guard - guard.terms.get((), 0) % step if step else guard
