"""A backward graph as a callable, compiled for each set of results that get a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_mlc.jit.compiled_graph import CompiledGraph
from torch_mlc.torch_private.modes import without_autocast

Absent = frozenset[int]
"""The positions of the arguments that are None in place of a gradient."""
Observer = Callable[[CompiledGraph, list[Any]], object]
"""Sees a compiled graph and its arguments, just before it runs."""


class BackwardPass:
    """`positions` are those of the gradients among its arguments."""

    def __init__(self, positions: Sequence[int], make: Callable[[Absent], CompiledGraph]) -> None:
        self.positions, self._make = positions, make
        self._compiled: dict[Absent, CompiledGraph] = {}
        self.on_new_graph: Callable[[Absent, CompiledGraph], None] | None = None
        self.observer: Observer | None = None

    def without(self, absent: Absent = frozenset()) -> CompiledGraph:
        if absent not in self._compiled:
            self._compiled[absent] = graph = self._make(absent)
            if self.on_new_graph:
                self.on_new_graph(absent, graph)
        return self._compiled[absent]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        with without_autocast():
            compiled = self.without(frozenset(n for n in self.positions if arguments[n] is None))
            if self.observer:
                self.observer(compiled, arguments)
            return compiled(arguments)
