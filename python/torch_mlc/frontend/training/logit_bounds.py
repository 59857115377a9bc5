"""Bounds attention's logits, as a soft cap does. A logit of -inf is hidden, and does not count."""

import math
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.library_ops import is_view
from torch_mlc.frontend.fx.origins import op_name

aten = torch.ops.aten


def largest_logit(node: Any, known: dict[Any, float]) -> float:
    """In magnitude, or infinite if it has no bound. `known` has the bounds so far."""
    if node not in known:
        known[node] = _bound(node, known)
    return known[node]


def _bound(node: Any, known: dict[Any, float]) -> float:
    if (number := _number(node)) is not None:
        return 0 if number == -math.inf else abs(number)
    if _keeps_values(node):
        return largest_logit(node.args[0], known)
    match op_name(node), node.args:
        case "aten.tanh" | "aten.sigmoid", _:
            return 1
        case ("aten.where", (_, first, second)) | ("aten.masked_fill", (first, _, second)):
            return max(largest_logit(first, known), largest_logit(second, known))
        case ("aten.mul", (term, factor)) if _is_positive(factor):
            return largest_logit(term, known) * _number(factor)
        case ("aten.mul", (factor, term)) if _is_positive(factor):
            return largest_logit(term, known) * _number(factor)
        case ("aten.div", (term, factor)) if _is_positive(factor) and not node.kwargs:
            return largest_logit(term, known) / _number(factor)
    return math.inf


def _keeps_values(node: fx.Node) -> bool:
    if node.target is aten._to_copy.default:
        return bool(node.meta["val"].is_floating_point())
    return node.target is aten.clone.default or (
        is_view(node) and node.target is not aten.view.dtype
    )


def _number(node: Any) -> Any:
    """None unless it is a constant."""
    if not isinstance(node, fx.Node):
        return node if isinstance(node, int | float) else None
    if _keeps_values(node) or node.target is aten.scalar_tensor.default:
        return _number(node.args[0])
    return None


def _is_positive(node: Any) -> bool:
    return 0 < (_number(node) or 0) < math.inf
