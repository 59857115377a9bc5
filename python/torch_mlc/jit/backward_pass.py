"""A backward graph as a callable, compiled for each set of results that get a gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import fx

from torch_mlc.frontend.fx.metadata import traced_value
from torch_mlc.frontend.fx_passes.foreach import unroll_foreach
from torch_mlc.frontend.fx_passes.seeding import seed_random_ops
from torch_mlc.frontend.training.memory import for_backward
from torch_mlc.frontend.training.unused_results import (
    absent_gradients,
    gradient_positions,
    without_gradients,
)
from torch_mlc.jit.aten_graphs import compile_graph
from torch_mlc.jit.compiled_graph import CompiledGraph
from torch_mlc.jit.specialization import Builder, Request
from torch_mlc.options import Options
from torch_mlc.torch_private.modes import without_autocast

Observer = Callable[[CompiledGraph, list[Any]], object]
"""Sees a compiled graph and its arguments, just before it runs."""


class BackwardPass:
    def __init__(self, module: fx.GraphModule, options: Options) -> None:
        unroll_foreach(module)
        seed_random_ops(module)
        self._module, self._options = module, options
        self._positions = gradient_positions(module.graph)
        self._compiled: dict[frozenset[int], CompiledGraph] = {}
        self.observer: Observer | None = None

    def without(self, absent: frozenset[int] = frozenset()) -> CompiledGraph:
        """`absent` has the positions of the arguments that are None in place of a gradient."""
        if absent not in self._compiled:
            own = without_gradients(self._module, absent) if absent else self._module
            adjust = partial(for_backward, own.graph)
            self._compiled[absent] = compile_graph(own, self._options, adjust)
        return self._compiled[absent]

    def likely_compile(self) -> tuple[Builder, Request]:
        """If some results are scalars, those are taken to be the loss."""
        nodes = self._module.graph.find_nodes(op="placeholder")
        others = frozenset(n for n in self._positions if getattr(traced_value(nodes[n]), "ndim", 0))
        has_loss = len(others) < len(self._positions)
        return self.without(others if has_loss else frozenset()).likely_compile()

    def __call__(self, arguments: list[Any]) -> list[Any]:
        with without_autocast():
            compiled = self.without(absent_gradients(self._positions, arguments))
            if self.observer:
                self.observer(compiled, arguments)
            return compiled(arguments)
