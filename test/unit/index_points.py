"""Random index expressions, each beside its values at every point, worked out by NumPy."""

import itertools
import operator
from dataclasses import dataclass
from functools import cache

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from torch_mlc.indexing import Expr, FloorDiv, Mod, Symbol, as_expr, symbol, variable

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=250,
    suppress_health_check=list(HealthCheck),
)

# Functions of the two symbolic sizes, which work on integers, arrays and expressions alike.
# They share many factors, as real sizes do, so that the simplifier's rules fire.
SIZES = [
    *(lambda s, t, n=n: s * 0 + n for n in (2, 4, 3, 6, 8, 12, 1)),
    lambda s, t: s,
    lambda s, t: t,
    lambda s, t: s * 2,
    lambda s, t: s * 4,
    lambda s, t: s * t,
    lambda s, t: s + 1,
    lambda s, t: s * 2 + 2,
    lambda s, t: (s + 1) // 2,
]
sizes = st.integers(0, len(SIZES) - 1)
factors = st.sampled_from([1, 2, 4, 3, 6, 8, 12, -1, -2, -4])


def positive(divisors):
    return np.ma.array(np.maximum(divisors.data, 1), mask=(divisors < 1).filled(True))


@dataclass(frozen=True)
class Sample:
    """`values` has an entry for each point, and is masked where a divisor was not positive."""

    expr: Expr
    values: np.ma.MaskedArray

    def combine(self, operation, other):
        if isinstance(other, int):
            return Sample(operation(self.expr, other), operation(self.values, other))
        values = other.values
        if operation in (operator.floordiv, operator.mod):
            values = positive(values)
        return Sample(operation(self.expr, other.expr), operation(self.values, values))


class Points:
    """Every value of two symbolic sizes up to four, and of variables below their extents. With
    `lows`, the sizes start at those, and their bounds say so."""

    def __init__(self, extents, lows=None):
        rows = [
            (s, t, *point)
            for s, t in itertools.product(*(range(low, 5) for low in lows or (0, 0)))
            for point in itertools.product(*(range(SIZES[n](s, t)) for n in extents))
        ]
        columns = list(map(np.ma.array, np.array(rows).T))
        self.symbols = [
            Sample(as_expr(Symbol(i, lows[i], 4, 3)) if lows else symbol(i), columns[i])
            for i in range(2)
        ]
        self.variables = [
            Sample(variable(f"d{i}", self.size(n).expr), columns[2 + i])
            for i, n in enumerate(extents)
        ]

    def size(self, number):
        s, t = self.symbols
        return Sample(SIZES[number](s.expr, t.expr), SIZES[number](s.values, t.values))

    def evaluate(self, expr):
        """The values of the expression as it is written, with no simplification."""
        total = np.zeros(len(self.symbols[0].values), np.int64)
        for monomial, factor in expr.terms.items():
            total += factor * np.prod([self._atom(atom) for atom in monomial], 0, np.int64)
        return total

    def _atom(self, atom):
        if isinstance(atom, FloorDiv | Mod):
            divide = np.floor_divide if isinstance(atom, FloorDiv) else np.mod
            return divide(self.evaluate(atom.dividend), np.maximum(self.evaluate(atom.divisor), 1))
        if isinstance(atom, Symbol):
            return self.symbols[atom.position].values.data
        return self.variables[int(atom.name[1:])].values.data

    def assert_matches(self, expr, values):
        assert not (self.evaluate(expr) != values).filled(False).any(), expr


points = st.lists(sizes, min_size=1, max_size=3).map(tuple).map(cache(Points))
bounded_points = st.builds(
    cache(Points),
    st.lists(sizes, min_size=1, max_size=3).map(tuple),
    st.tuples(st.integers(0, 2), st.integers(1, 3)),
)


@st.composite
def samples(draw, points, depth=3):
    """An expression that an affine map can hold: only sizes multiply and divide."""
    kind = draw(st.sampled_from(["leaf", "sum", "divide", "remainder", "split"][: 4 * depth + 1]))
    if kind == "leaf":
        return draw(st.sampled_from(points.variables * 2 + points.symbols))
    first, size = draw(samples(points, depth - 1)), points.size(draw(sizes))
    if kind == "sum":
        scale = draw(factors | st.just(size))
        other = draw(samples(points, depth - 1) | st.integers(-9, 9))
        return first.combine(operator.mul, scale).combine(operator.add, other)
    if draw(st.booleans()):
        first = first.combine(operator.mul, draw(factors))
        first = first.combine(operator.add, draw(samples(points, 0) | st.integers(-9, 9)))
    quotient = first.combine(operator.floordiv, size)
    remainder = first.combine(operator.mod, size)
    if kind != "split":
        return quotient if kind == "divide" else remainder
    # The two halves of a reshape, put together again or nearly so.
    quotient = quotient.combine(operator.add, draw(st.sampled_from([0, 1, -2])))
    if draw(st.booleans()):
        quotient = quotient.combine(operator.mod, points.size(draw(sizes)))
    stride = draw(st.just(size) | sizes.map(points.size))
    return quotient.combine(operator.mul, stride).combine(operator.add, remainder)
