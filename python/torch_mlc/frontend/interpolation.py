"""Linear interpolation by eager's formula.

Tracing writes it as `a + (b - a) * w`, which makes NaN of an infinite `a`, and overflows where `a`
and `b` are large and of opposite signs. Eager takes `a * (1 - w) + b * w`.
"""

import re
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.traced_ops import Edit, calls

aten = torch.ops.aten

_INTERPOLATION = re.compile(r"<function (interpolate|upsample\w*) |upsample_\w*linear\dd")


def weigh_both_neighbours(module: fx.GraphModule) -> None:
    """Rewrites a traced graph."""
    sums = [*filter(_interpolates, calls(module.graph, aten.add.Tensor))]
    for total in sums:
        first, product = total.all_input_nodes
        difference, weight = product.all_input_nodes
        edit = Edit(total)
        near = edit(aten.mul.Tensor, first, edit(aten.rsub.Scalar, weight, 1))
        total.args = near, edit(aten.mul.Tensor, difference.args[0], weight)
        for node in (product, difference):
            if not node.users:
                module.graph.erase_node(node)
    if sums:
        module.recompile()


def _interpolates(total: Any) -> bool:
    if not any(_INTERPOLATION.search(source.target) for source in total.meta.get("from_node", ())):
        return False
    first, product = total.args
    if getattr(product, "target", None) is not aten.mul.Tensor or len(product.all_input_nodes) < 2:
        return False
    difference = product.args[0]
    return difference.target is aten.sub.Tensor and difference.args[1] is first
