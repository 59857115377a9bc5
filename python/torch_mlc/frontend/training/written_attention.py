"""Recognises attention that is written out, where it needs gradients.

    softmax((q @ k.mT * scale).masked_fill(hidden, -inf), -1) @ v

As it stands, every score would be saved for the backward pass. This is done before tracing, since
the library's fused kernels bring their own gradient. For inference, `mlc-form-attention` knows more
spellings and generates the kernel.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._inductor import config as compile_config
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_mlc.analysis.attention import FAR_BELOW
from torch_mlc.frontend.origins import op_name
from torch_mlc.frontend.training.fixed_masks import equivalent_flag, example_of, may_be_written

_PRODUCTS = ("matmul", "bmm")
_CASTS = ("to", "float", "type", "type_as")


@dataclass
class WrittenAttention:
    """`steps` lead back from the second product to the first."""

    steps: list[fx.Node]
    scale: float = 1.0
    dropout: float = 0.0
    is_causal: bool = False
    hidden: fx.Node | None = None

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        """The queries, the transposed keys and the values."""
        return self.steps[-1].args[0], self.steps[-1].args[1], self.steps[0].args[1]


def written_attention(last: fx.Node) -> WrittenAttention | None:
    """The attention that ends in this node, if any."""
    if _name(last) not in _PRODUCTS or len(last.args) != 2 or last.kwargs:
        return None
    found = WrittenAttention([last])
    for takes in (_takes_after_softmax, _takes_softmax, _takes_before_softmax, _takes_product):
        is_repeated = takes in (_takes_after_softmax, _takes_before_softmax)
        count = len(found.steps)
        while _is_private(node := found.steps[-1].args[0]) and takes(found, node):
            found.steps.append(node)  # type: ignore[arg-type]
            if not is_repeated:
                break
        if not is_repeated and len(found.steps) == count:
            return None
    return found if _suits_the_library(found) else None


def _name(node: fx.Node) -> str:
    """Of one of torch's methods or functions, or of an operator."""
    module = getattr(node.target, "__module__", None) or "torch"
    is_known = node.op in ("call_method", "call_function") and module.startswith(("torch", "_op"))
    return op_name(node).removeprefix("aten.") if is_known else ""


def _is_private(node: Any) -> bool:
    is_used_once = isinstance(node, fx.Node) and len(node.users) == 1 and bool(node.args)
    return is_used_once and getattr(example_of(node), "requires_grad", False)


def _setting(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if len(node.args) > position else node.kwargs.get(name, default)


def _is_harmless_cast(found: WrittenAttention, node: fx.Node) -> bool:
    if _name(node) not in _CASTS:
        return False
    result, source, own = (example_of(n) for n in (found.steps[0], node.all_input_nodes[0], node))
    return own.device == source.device and own.dtype in (result.dtype, torch.float32)


def _takes_after_softmax(found: WrittenAttention, node: Any) -> bool:
    if _name(node) != "dropout":
        return _is_harmless_cast(found, node)
    p, is_on = (
        _setting(node, 1, "p", 0.5),
        _setting(node, 2, "training", "train" not in node.kwargs),
    )
    if is_on is False and not node.kwargs.get("train"):
        return True
    if found.dropout or not isinstance(p, int | float) or p >= 1 or is_on is not True:
        return False
    found.dropout = p
    return not (p and compile_config.fallback_random)


def _takes_softmax(found: WrittenAttention, node: Any) -> bool:
    return _name(node) == "softmax" and _setting(node, 1, "dim") in (-1, example_of(node).ndim - 1)


def _takes_before_softmax(found: WrittenAttention, node: Any) -> bool:
    name, is_masked = _name(node), found.is_causal or found.hidden is not None
    if _is_harmless_cast(found, node):
        return True
    if node.kwargs or len(node.args) < 2:
        return False
    other = node.args[1]
    if (
        name in ("mul", "div", "truediv")
        and isinstance(other, int | float)
        and 0 < other < math.inf
    ):
        found.scale *= other if name == "mul" else 1 / other
        return True
    # A factor after a finite mask could bring what it hides back into view.
    if is_masked or found.scale != 1 or not isinstance(other, fx.Node):
        return False
    if name == "add" and getattr(example_of(other), "dtype", torch.bool) != torch.bool:
        found.is_causal = bool(equivalent_flag(other))
    elif name == "masked_fill" and isinstance(fill := node.args[2], float) and fill < FAR_BELOW:
        found.is_causal = bool(equivalent_flag(other, hides=True))
        # Where a finite number fills a whole row, the library would lose the gradient.
        found.hidden = other if not found.is_causal and fill == -math.inf else None
    return found.is_causal or found.hidden is not None


def _takes_product(found: WrittenAttention, node: Any) -> bool:
    return _name(node) in _PRODUCTS and len(node.args) == 2 and not node.kwargs


def _suits_the_library(found: WrittenAttention) -> bool:
    query, keys, value = operands = [*map(example_of, found.operands)]
    if any(type(operand) is not FakeTensor for operand in operands):  # Subclasses, and `vmap`.
        return False
    result, *_, scores = examples = [example_of(step) for step in found.steps]
    pairs = [(x.shape[:-2], query.shape[:-2]) for x in (keys, value)]
    pairs += [(x.shape, scores.shape) for x in examples[1:]]
    inputs = [*found.operands[:2], *([found.hidden] if found.hidden else [])]
    return (
        query.ndim == keys.ndim == value.ndim in (3, 4)
        and result.requires_grad
        and result.dtype == scores.dtype
        and result.is_floating_point()
        and all(statically_known_true(sym_eq(tuple(a), tuple(b))) for a, b in pairs)
        and not any(map(may_be_written, inputs))
    )
