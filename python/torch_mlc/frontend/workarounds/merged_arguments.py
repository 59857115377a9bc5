"""Replaces arguments that overlap by one flat tensor, of which the graph itself takes the views.

AOTAutograd would do the like, but gives wrong results: it takes many overlapping windows of a
matrix to be disjoint, and applies the steps that made a returned view to the wrong tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_mlc.errors import OverlapError
from torch_mlc.frontend.fx.library_ops import STARTS_STORAGE
from torch_mlc.frontend.fx.metadata import is_wrapper
from torch_mlc.frontend.workarounds.aliasing import placement, shares_storage, span
from torch_mlc.torch_private.tracing import PlainAOTInput, TracingContext


class MergedArguments:
    """Each of `groups` has the positions of the arguments in one storage. The merged graph takes a
    tensor for each group, and then the other arguments."""

    def __init__(self, example: Sequence[Any], groups: Sequence[Sequence[int]]) -> None:
        self._groups = groups
        merged = {position for group in groups for position in group}
        self._others = [position for position in range(len(example)) if position not in merged]
        self._lengths = []
        for group in groups:
            tensors = [example[position] for position in group]
            if obstacle := _obstacle(tensors, example):
                raise OverlapError(f"a mutated argument overlaps another, and {obstacle}")
            self._lengths.append(max(span(t)[1] for t in tensors) // tensors[0].itemsize)
        self._placements = {position: placement(example[position]) for position in merged}

    def of_call(self, arguments: Sequence[Any]) -> list[Any]:
        # From the start of the storage, since that is where `as_strided` counts from.
        flat = [
            arguments[group[0]].as_strided((length,), (1,), 0)
            for group, length in zip(self._groups, self._lengths, strict=True)
        ]
        return flat + [arguments[position] for position in self._others]

    def for_tracing(self, example: Sequence[Any]) -> list[Any]:
        firsts = [example[group[0]] for group in self._groups]
        kinds = [{"dtype": first.dtype, "device": first.device} for first in firsts]
        with TracingContext.get().fake_mode:  # type: ignore[union-attr]
            flat = [torch.empty(n, **kind) for n, kind in zip(self._lengths, kinds, strict=True)]
        return flat + [example[position] for position in self._others]

    def rewrite(self, module: fx.GraphModule) -> fx.GraphModule:
        graph, old = fx.Graph(), module.graph.find_nodes(op="placeholder")
        flat = [graph.placeholder(f"storage_{number}") for number in range(len(self._groups))]
        new = {old[position]: graph.node_copy(old[position]) for position in self._others}
        for storage, group in zip(flat, self._groups, strict=True):
            for position in group:
                view = storage, *self._placements[position]
                new[old[position]] = graph.call_function(torch.ops.aten.as_strided.default, view)
        graph.output(graph.graph_copy(module.graph, new))
        return fx.GraphModule(module, graph)

    def mark(self, forward: fx.Graph) -> None:
        """`forward` is what AOTAutograd has made of the merged graph."""
        flat = [PlainAOTInput(number) for number in range(len(self._groups))]
        for node in forward.find_nodes(op="placeholder"):
            if node.meta.get("desc") in flat:
                node.meta[STARTS_STORAGE] = True


def _obstacle(tensors: Sequence[torch.Tensor], arguments: Sequence[Any]) -> str | None:
    needs_gradients = any(isinstance(a, torch.Tensor) and a.requires_grad for a in arguments)
    if any(t.requires_grad for t in tensors) or (needs_gradients and torch.is_grad_enabled()):
        return "gradients are required"
    if any(map(is_wrapper, tensors)):
        return "one is inside a tensor subclass"
    if not shares_storage(tensors):
        return "they are not views of one storage"
    if len({t.dtype for t in tensors}) > 1:
        return "their dtypes differ"
    if any(t.is_conj() or t.is_neg() for t in tensors):
        return "one is a lazily conjugated or negated view"
    return None
