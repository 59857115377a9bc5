"""The symbols that tracing gave a graph's sizes, and how to read them from its arguments."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_mlc.frontend.fx.metadata import is_plain_tensor, traced_tensors, traced_value
from torch_mlc.frontend.fx.size_formulas import computed, rounded_parts
from torch_mlc.indexing import MAX_SIZE

_Reader = Callable[[Sequence[Any]], int]


class Place(NamedTuple):
    """An argument that is a number, or else its size or stride, is `scale * symbol + shift`."""

    position: int
    method: str = ""
    axis: int = 0
    scale: int = 1
    shift: int = 0

    def reader(self) -> _Reader:
        position, method, axis, scale, shift = self
        if (scale, shift) != (1, 0):
            read = Place(position, method, axis).reader()
            return lambda arguments: (read(arguments) - shift) // scale
        if not method:
            return operator.itemgetter(position)
        of_tensor = getattr(torch.Tensor, method)
        return lambda arguments: of_tensor(arguments[position], axis)


@dataclass(frozen=True)
class TracedSize:
    """`symbol` is sympy's. `low` and `high` are what tracing knows of it, and `example` is the
    value that it was traced with. One that `is_width` is the last size of a matrix of floats.
    One that is computed from others has no `place`."""

    symbol: Any
    name: str
    read: _Reader
    low: int
    high: int
    example: int
    is_width: bool
    place: Place | None = None


def traced_sizes(graph: fx.Graph) -> list[TracedSize]:
    """Those that shape a tensor. Others, such as a step count, stay values of the call."""
    extents = {
        size.node.expr: size
        for tensor in traced_tensors(graph)
        for size in (*tensor.shape, *tensor.stride())
        if isinstance(size, torch.SymInt) and not free_unbacked_symbols(size)
    }
    if not (shaping := {symbol for expr in extents for symbol in expr.free_symbols}):
        return []
    arguments = [*map(traced_value, graph.find_nodes(op="placeholder"))]
    given = [pair for at, traced in enumerate(arguments) for pair in _sizes_in(at, traced)]
    widths = {symbol for traced in arguments for symbol in _widths(traced)}
    found: dict[Any, TracedSize] = {}
    for size, place in sorted(given, key=lambda pair: not pair[0].node.expr.is_Symbol):
        expr, known = size.node.expr, size.node.shape_env
        if not expr.free_symbols <= shaping or expr.free_symbols <= found.keys():
            continue
        symbol, place = _solved(expr, place)
        own = _traced_size(symbol, place.reader(), known, symbol in widths)
        found[symbol] = replace(own, place=place)
    for expr, size in extents.items():
        for part in rounded_parts(expr):
            if part not in found and part.free_symbols <= found.keys():
                read = _derived(part, [found[symbol] for symbol in part.free_symbols])
                found[part] = _traced_size(part, read, size.node.shape_env, False)
    return list(found.values())


def _traced_size(symbol: Any, read: _Reader, known: Any, is_width: bool) -> TracedSize:
    bounds, sources = known.bound_sympy(symbol), known.var_to_sources.get(symbol)
    low, high = (int(max(min(n, MAX_SIZE), -1)) for n in (bounds.lower, bounds.upper))
    name = _name(sources[0]) if sources else str(symbol)
    example = int(symbol.xreplace(_examples(known)))
    return TracedSize(symbol, name, read, low, high, example, is_width)


def _derived(expr: Any, sources: Sequence[TracedSize]) -> _Reader:
    """A size such as `floor(1.5 * n)` is a symbol of its own, since an index cannot say it."""

    @lru_cache(maxsize=1024)
    def value(*values: int) -> int:
        return int(computed(expr, {s.symbol: n for s, n in zip(sources, values, strict=True)}))

    return lambda arguments: value(*[source.read(arguments) for source in sources])


def traced_volumes(graph: fx.Graph) -> list[Any]:
    """The number of elements of each tensor whose sizes are symbolic."""
    shapes = (tuple(getattr(n, "node", n) for n in t.shape) for t in traced_tensors(graph))
    exprs = [tuple(getattr(size, "expr", size) for size in shape) for shape in shapes]
    volumes = {shape: math.prod(shape) for shape in set(exprs)}
    return [volumes[shape] for shape in exprs if not isinstance(volumes[shape], int)]


def _examples(known: Any) -> Mapping[Any, Any]:
    return known.backed_var_to_val if hasattr(known, "backed_var_to_val") else known.var_to_val


def _name(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def _sizes_in(position: int, traced: Any) -> Iterator[tuple[Any, Place]]:
    if isinstance(traced, torch.SymInt):
        yield traced, Place(position)
    for axis in range(traced.ndim) if is_plain_tensor(traced) else ():
        for method in ("size", "stride"):
            if isinstance(size := getattr(traced, method)(axis), torch.SymInt):
                yield size, Place(position, method, axis)


def _widths(traced: Any) -> Iterator[Any]:
    if is_plain_tensor(traced) and traced.is_floating_point() and traced.ndim > 1:
        for size, stride in zip(traced.shape, traced.stride(), strict=True):
            if isinstance(size, torch.SymInt) and isinstance(stride, int) and stride == 1:
                yield size.node.expr


def _solved(expr: Any, place: Place) -> tuple[Any, Place]:
    """The symbol of `a * symbol + b`. Any other expression is taken for a symbol itself."""
    shift, term = expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    if expr.is_Symbol or not (symbol.is_Symbol and scale.is_Integer and shift.is_Integer):
        return expr, place
    return symbol, place._replace(scale=int(scale), shift=int(shift))
