"""Keeps `verify` from repeating what must happen once: collectives, and the user's own code.

A second collective on one rank would hang it, or be paired with another rank's next one. So the
reference is handed the results that the plan got.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.library_ops import awaits_collective, is_foreign, starts_collective
from torch_mlc.frontend.metadata import traced_value
from torch_mlc.frontend.overwriting import WRITTEN_BY_CALL
from torch_mlc.plan import LibraryCall, Step
from torch_mlc.runtime.accuracy import duplicate


class Effects:
    """Those of one run of a plan, on `arguments`."""

    def __init__(
        self, graph: fx.Graph, arguments: Sequence[Any], generators: Sequence[torch.Generator]
    ) -> None:
        self._nodes = {n: node for n, node in enumerate(graph.nodes) if is_foreign(node)}
        self._arguments = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=False))
        self.results: dict[fx.Node, Any] = {}
        self._generators, self._states = generators, dict[fx.Node, list[torch.Tensor]]()

    def record(self, step: Step, slots: Sequence[Any]) -> None:
        if not isinstance(step, LibraryCall) or step.node not in self._nodes:
            return
        node, values = self._nodes[step.node], [slots[slot] for slot, _ in step.outputs]
        is_whole = len(values) == 1 and step.outputs[0][1] is None
        result = values[0] if is_whole else _nest(traced_value(node), iter(values))
        # A later step may write over a result. One that is in flight is read only by its wait.
        self.results[node] = result if starts_collective(node) else duplicate(result)
        if not awaits_collective(node):  # Only waits may run out of the graph's order.
            self._states[node] = [generator.get_state() for generator in self._generators]

    def replay(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        """The node's result. It also does what the call did to arguments and to generators."""
        for generator, state in zip(self._generators, self._states.get(node, ()), strict=False):
            generator.set_state(state)
        for operand in node.all_input_nodes:
            if WRITTEN_BY_CALL in operand.meta:
                values[operand].copy_(self._arguments[operand])
        return self.results[node]


def _nest(traced: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(traced, list | tuple):
        return [_nest(part, leaves) for part in traced]
    return next(leaves)
