"""Which values of a graph's symbolic sizes one compiled variant serves, and how it names them."""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from types import MappingProxyType
from typing import Any

from torch_mlc.frontend.fx.size_formulas import computed
from torch_mlc.frontend.fx.sizes import Guard, Guards, size_of
from torch_mlc.indexing import MAX_SIZE, Expr, Symbol, as_expr
from torch_mlc.jit.shapes.traced_sizes import TracedSize

# So many elements of half precision are the widest access. Shorter rows gain little by it.
_MULTIPLE, _MIN_MULTIPLE = 8, 32
# Within so many elements, the index arithmetic of a kernel fits 32 bits.
_MAX_ELEMENTS = 1 << 30
# A greater limit is not the user's or the model's, but that of some library's arithmetic.
_MAX_STATED = 1 << 20
_SIGNS: dict[Any, str] = {operator.ge: ">=", operator.eq: "==", operator.ne: "!="}


@dataclass(frozen=True)
class _Binding:
    """The traced size is `scale` times the symbol, or with none, `scale` itself."""

    traced: TracedSize
    scale: int
    symbol: Symbol | None

    def objection(self, value: int) -> str | None:
        name, symbol = self.traced.name, self.symbol
        if symbol is None:
            return None if value == self.scale else f"{name} is {value}, and not {self.scale}"
        if value % self.scale:
            return f"{name} is {value}, which is no multiple of {self.scale}"
        if symbol.low <= value // self.scale <= symbol.high:
            return None
        low, high = sorted((symbol.low * self.scale, symbol.high * self.scale))
        return f"{name} is {value}, and not from {low} to {high}"


class Assumptions:
    """Made for the call whose traced sizes have these `values`. The sizes in `fixed` are compiled
    in. Each other may grow by the factor of `growth` at least, and as far as 32 bits allow for the
    `volumes`, which are the sympy expressions of the tensors' numbers of elements. A size in
    `equal_sizes` shares the symbol of an earlier one."""

    def __init__(
        self,
        traced: Sequence[TracedSize],
        values: Sequence[int],
        volumes: Collection[Any] = (),
        fixed: Collection[TracedSize] = (),
        equal_sizes: Mapping[TracedSize, TracedSize] = MappingProxyType({}),
        growth: int = 4,
    ) -> None:
        self.symbols: list[Symbol] = []
        bindings: dict[TracedSize, _Binding] = {}
        given = dict(zip(traced, values, strict=True))
        free = {size: value for size, value in given.items() if size not in fixed}
        limits = _limits(given, free, volumes, growth)
        for size, value in given.items():
            if size not in free:
                bindings[size] = _Binding(size, value, None)
            elif size in equal_sizes:
                bindings[size] = replace(bindings[equal_sizes[size]], traced=size)
            else:
                bindings[size] = self._bind(size, value, limits[size])
        self._bindings = [*bindings.values()]
        self.guards = Guards(self._sizes(values))
        self.sizes: dict[Any, int] = {
            each.traced.symbol: size_of(as_expr(each.symbol or 1) * each.scale, self.guards)
            for each in self._bindings
        }
        """What stands for each of sympy's symbols."""

    def written(self) -> tuple[Any, ...]:
        """As plain data, with all that it takes to choose among variants."""
        bindings = [(each.scale, each.symbol) for each in self._bindings]
        return bindings, [(expr, _SIGNS[test]) for expr, test in self.guards.found]

    @classmethod
    def read(cls, traced: Sequence[TracedSize], written: tuple[Any, ...]) -> "Assumptions":
        (bindings, guards), self = written, cls([], ())
        tests = {sign: test for test, sign in _SIGNS.items()}
        self._bindings = [_Binding(size, *own) for size, own in zip(traced, bindings, strict=True)]
        self.guards.found = {Guard(expr, tests[sign]): None for expr, sign in guards}
        self.sizes = {size.symbol: size.example for size in traced}
        return self

    def _bind(self, size: TracedSize, value: int, limit: int) -> _Binding:
        scale, low = 1, min(max(size.low, 0), value)
        if value < 0:
            scale, low = -1, 1
        elif size.is_width and value % _MULTIPLE == 0 and value >= _MIN_MULTIPLE:
            scale, low = _MULTIPLE, max(-(-low // _MULTIPLE), 1)
        high = limit // abs(scale)
        self.symbols.append(Symbol(len(self.symbols), low, high, value // scale))
        return _Binding(size, scale, self.symbols[-1])

    def _sizes(self, values: Sequence[int]) -> tuple[int, ...]:
        pairs = zip(self._bindings, values, strict=True)
        return tuple({each.symbol: n // each.scale for each, n in pairs if each.symbol}.values())

    def sizes_for(self, values: Sequence[int]) -> tuple[int, ...] | None:
        """What the plan takes as its sizes. None if it is not for these values."""
        return None if self.objection(values) else self._sizes(values)

    def objection(self, values: Sequence[int]) -> str | None:
        sizes = self._sizes(values)
        for binding, value in zip(self._bindings, values, strict=True):
            if found := binding.objection(value):
                return found
            if binding.symbol and sizes[binding.symbol.position] * binding.scale != value:
                return f"{binding.traced.name} is {value}, and differs from a size that it equalled"
        for expr, test in self.guards.found:
            if not test(expr.evaluate(sizes), 0):
                return f"an op was compiled for {self._spelled(expr)} {_SIGNS[test]} 0"
        return None

    def is_outgrown(self, values: Sequence[int]) -> bool:
        pairs = zip(self._bindings, values, strict=True)
        return any(each.symbol and n // each.scale > each.symbol.high for each, n in pairs)

    def equal_sizes(self) -> dict[TracedSize, TracedSize]:
        """The sizes that an op has needed to equal an earlier one, though tracing had not."""
        equal = {expr for expr, test in self.guards.found if test is operator.eq}
        pairs = combinations((each.traced for each in self._bindings if each.symbol), 2)
        gaps = {(a, b): as_expr(self.sizes[a.symbol] - self.sizes[b.symbol]) for a, b in pairs}
        return {b: a for (a, b), gap in gaps.items() if gap in equal or gap * -1 in equal}

    def traced_in(self, expr: Expr) -> set[TracedSize]:
        return {each.traced for each in self._bindings if each.symbol in expr.leaves}

    def widths(self) -> set[Symbol]:
        return {each.symbol for each in self._bindings if each.symbol and each.traced.is_width}

    def _spelled(self, expr: Expr) -> str:
        text = repr(expr)
        for each in (binding for binding in self._bindings if binding.symbol):
            name = each.traced.name if each.scale == 1 else f"({each.traced.name} / {each.scale})"
            text = text.replace(repr(as_expr(each.symbol or 1)), name)
        return text


def _limits(
    given: dict[TracedSize, int], free: dict[TracedSize, int], volumes: Collection[Any], growth: int
) -> dict[TracedSize, int]:
    """All sizes get one limit, the greatest that keeps every tensor small enough."""

    def limit(size: TracedSize, common: int) -> int:
        if 0 <= free[size] <= size.high <= _MAX_STATED:
            return size.high
        return min(max(common, 1 << (growth * abs(free[size])).bit_length()), MAX_SIZE)

    distinct = set(volumes)
    for power in range(_MAX_ELEMENTS.bit_length() - 1, 3, -1):
        limits = {size: limit(size, 1 << power) for size in free}
        largest = {size.symbol: limits.get(size, value) for size, value in given.items()}
        if all(abs(computed(volume, largest) or 0) <= _MAX_ELEMENTS for volume in distinct):
            break
    return limits
