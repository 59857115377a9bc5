"""What the rules that outline each kind of op share."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch_mlir import ir

from torch_mlc.analysis.operands import Level, through_views
from torch_mlc.analysis.shapes import Shapes
from torch_mlc.indexing import Expr, Index, Shape, identity_index
from torch_mlc.ir import builder, casts, graph_builder
from torch_mlc.ir.library import BORROWS, PURE, LibraryFunctions
from torch_mlc.ir.module import entry_function
from torch_mlc.passes.library.buffers import Buffers
from torch_mlc.plan import TensorSpec
from torch_mlc.targets.description import Target


class Calls:
    def __init__(self, module: ir.Module, target: Target) -> None:
        entry = entry_function(module)
        self.target, self.shapes = target, Shapes(entry)
        self.buffers = Buffers(module, self.shapes)
        self._results: list[ir.Value] = []
        self._functions = LibraryFunctions(entry)
        self._views: dict[tuple[Level, Shape, bool], ir.Value] = {}

    def call(
        self,
        function: str,
        arguments: Sequence[Any],
        result: TensorSpec,
        reason: str,
        keywords: Mapping[str, Any] = MappingProxyType({}),
        flags: Sequence[str] = (),
        place: tuple[int, int] = (0, 1),
    ) -> ir.Value:
        """The tensors among the arguments must be in memory. `place` has the number of the result,
        and how many the function gives."""
        operands: list[ir.Value] = []

        def encoded(item: Any) -> Any:
            if not isinstance(item, ir.Value):
                return item
            operands.append(item)
            return {"operand": len(operands) - 1}

        given, flags = [*map(encoded, arguments)], (PURE, BORROWS, *flags)
        specs = [result if number == place[0] else None for number in range(place[1])]
        call = self._functions.call(
            function, operands, given, keywords, specs, reason=reason, flags=flags
        )
        value: ir.Value = call.results[place[0]]
        self.buffers.specs[value] = result
        self._results.append(value)
        return value

    def drop_copies(self) -> None:
        """To be called last, when the ops that the calls replace are gone."""
        for result in self._results:
            self.buffers.drop_copies_of(result)

    def view(
        self,
        source: ir.Value,
        shape: Shape,
        index: Callable[[Index], Sequence[Expr]],
        padded: bool = False,
    ) -> ir.Value:
        """The very same value each time, so that calls share what is stored of it."""
        point = identity_index(shape)
        place = tuple(index(point))
        levels = [Level(source, place)] if padded else through_views(source, place, self.shapes)
        *_, deepest = (level for level in levels if not level.guards)
        if deepest.place == point and shape == self.shapes.of(deepest.value):
            return deepest.value
        if (key := (deepest, shape, padded)) not in self._views:
            sizes = self.shapes.sizes
            self._views[key] = graph_builder.view(source, shape, index, sizes, padded=padded)
        return self._views[key]

    def add_bias(self, result: ir.Value, bias: ir.Value, axis: int, old: ir.Value) -> ir.Value:
        """For the next kernel to do. `bias` runs along `axis`, and the sum is to replace `old`."""
        shape, sizes = self.shapes.of(result), self.shapes.sizes
        wide = casts.widened(bias, self.shapes.of(bias), sizes)
        terms = casts.widened(result, shape, sizes), self.view(wide, shape, lambda i: [i[axis]])
        total = graph_builder.pointwise(
            terms, terms[0].type, shape, sizes, lambda *pair: builder.value("arith.addf", pair)
        )
        return casts.rounded_like(total, old, shape, sizes)
