"""Numbers that change from call to call, and that only the host knows.

Dynamo passes a Python int as it is, and a Python float as a tensor on the CPU. Kernels read such a
number from a tensor of one element on their own device, which is filled anew before each call.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.library_ops import effect_marks
from torch_mlc.frontend.metadata import is_plain_tensor, traced_value
from torch_mlc.ir.library import PURE

_DTYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class HostScalar:
    """`steps` compute the number from the graph's arguments, which `positions` locates."""

    positions: dict[fx.Node, int]
    steps: list[fx.Node]
    node: fx.Node
    dtype: torch.dtype
    device: torch.device

    def fill(self, arguments: Sequence[Any]) -> torch.Tensor:
        values = {node: arguments[position] for node, position in self.positions.items()}
        for step in self.steps:
            operands, keywords = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
            assert callable(step.target)
            values[step] = step.target(*operands, **keywords)
        value = values[self.node]
        # A fill carries its value with the launch, where a copy would wait for the GPU.
        number = value.item() if isinstance(value, torch.Tensor) else value
        return torch.full((), number, dtype=self.dtype, device=self.device)


def host_scalar(node: fx.Node, device: torch.device) -> HostScalar | None:
    """None unless the node is a number that follows from such arguments alone."""
    nodes = [node]
    for step in nodes:
        is_argument = step.op == "placeholder"
        if _dtype(step, device) is None or not (is_argument or PURE in effect_marks(step)):
            return None
        nodes += [operand for operand in step.all_input_nodes if operand not in nodes]
    placeholders = node.graph.find_nodes(op="placeholder")
    positions = {item: position for position, item in enumerate(placeholders) if item in nodes}
    dtype = _dtype(node, device)
    assert dtype is not None
    return HostScalar(positions, sorted(set(nodes) - set(positions)), node, dtype, device)


def _dtype(node: fx.Node, device: torch.device) -> torch.dtype | None:
    traced = traced_value(node)
    if is_plain_tensor(traced) and traced.ndim == 0 and traced.is_cpu and device.type != "cpu":
        return traced.dtype
    return _DTYPES.get(type(traced))
