"""Finds the look-ups that only repeat each element, as upsampling by a whole factor does.

Those are views. A look-up works out and checks an index for each result, and hides from the cost
model that neighbours read the same element.
"""

from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.metadata import Metadata, graph_device, traced_value
from torch_mlc.frontend.fx.own_ops import define
from torch_mlc.frontend.fx.traced_ops import calls
from torch_mlc.frontend.fx_passes.constant_folding import constant_value
from torch_mlc.torch_private.tracing import disable_current_modes, unset_fake_temporarily

aten = torch.ops.aten

_REPEATED = define(
    "repeated_index(Tensor x, Tensor?[] indices) -> Tensor",
    lambda x, indices: aten._unsafe_index(x, indices),
)


def find_repeated_indices(graph: fx.Graph) -> None:
    for node in calls(graph, aten._unsafe_index.Tensor):
        if _only_repeats(node.args[0], node.args[1]):
            node.target = _REPEATED


def _only_repeats(x: Any, indices: Any) -> bool:
    """Whether neighbouring axes are indexed, each by itself, with 0, 0, 1, 1, ... or the like."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != given[-1][0] - given[0][0] + 1:
        return False
    with unset_fake_temporarily(), disable_current_modes():
        for axis, index in given:
            size, shape = traced_value(x).shape[axis], traced_value(index).shape
            if {*map(type, (size, *shape))} != {int} or not shape or not 0 < size <= shape[0]:
                return False
            places = torch.arange(size, device="cpu").repeat_interleave(shape[0] // size)
            value = constant_value(index, Metadata(graph_device(x.graph), {}))
            if value is None or not value.equal(places.view(-1, *[1] * (given[-1][0] - axis))):
                return False
    return True
