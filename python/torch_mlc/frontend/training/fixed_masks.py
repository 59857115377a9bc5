"""Finds, before AOTAutograd traces, the attention masks that hide nothing or are causal.

Where gradients are needed, tracing chooses the library's kernel, and given any mask it chooses one
that skips no scores. For inference, `masks.py` does the same after tracing.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mlc.analysis.attention import FAR_BELOW

_MOST_BYTES = 1 << 28
_MOST_OPS = 200


def visible_keys(mask: torch.Tensor | None) -> torch.Tensor | None:
    """Which keys a known mask shows, provided that it shows or hides each outright."""
    if mask is None:
        return None
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if mask.dtype == torch.bool:
        return mask
    is_hidden = mask.double() < FAR_BELOW
    return ~is_hidden if (is_hidden | (mask == 0)).all() else None


def equivalent_flag(mask: fx.Node, hides: bool = False) -> bool | None:
    """The value of `is_causal` that can replace the mask, if there is one. One that `hides` is
    true where a key is not seen."""
    with unset_fake_temporarily():
        value = _constant(mask)
        if value is None or value.ndim < 2 or (visible := visible_keys(value)) is None:
            return None
        visible = ~visible if hides else visible
        if visible.all():
            return False
        causal = torch.ones(value.shape[-2:], dtype=torch.bool, device="cpu").tril()
        is_square = value.shape[-1] == value.shape[-2]
        return True if is_square and visible.eq(causal).all() else None


def example_of(node: fx.Node) -> Any:
    """Dynamo and `torch.export` record it under different names."""
    return node.meta.get("example_value", node.meta.get("val"))


def _constant(node: fx.Node) -> torch.Tensor | None:
    steps = [node]
    for step in steps:
        if len(steps) > _MOST_OPS or not _can_evaluate(step):
            return None
        steps += [operand for operand in step.all_input_nodes if operand not in steps]
    values: dict[fx.Node, Any] = {}
    with suppress(RuntimeError, IndexError), _OnHost():
        for step in sorted(steps):
            arguments, keywords = fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
            target: Any = step.target
            function = getattr(torch.Tensor, target) if step.op == "call_method" else target
            values[step] = function(*arguments, **keywords)
            if values[step].dtype != example_of(step).dtype:  # It was traced under autocast.
                return None
    return values.get(node)


def _can_evaluate(node: fx.Node) -> bool:
    example = example_of(node)
    if node.op not in ("call_function", "call_method") or type(example) is not FakeTensor:
        return False
    size = example.untyped_storage().nbytes()
    return isinstance(size, int) and size <= _MOST_BYTES and not may_be_written(node)


def may_be_written(node: fx.Node) -> bool:
    if "example_value" in node.meta:
        return example_of(node).is_inference() or example_of(node)._version > 0
    schemas = (getattr(other.target, "_schema", None) for other in node.graph.nodes)
    return any(schema and schema.is_mutable for schema in schemas)


class _OnHost(TorchDispatchMode):
    """Runs ATen's ops on the CPU, and refuses any whose result could differ from run to run."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if func.namespace != "aten" or is_random or "empty" in func.name():
            raise RuntimeError(f"{func} does not give a constant")
        keywords = dict(kwargs or {})
        return func(*args, **keywords | ({"device": "cpu"} if "device" in keywords else {}))
