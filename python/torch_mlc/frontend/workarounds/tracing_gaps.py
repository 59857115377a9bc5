"""Respells the calls in Dynamo's graph whose meaning AOTAutograd's tracing would change."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torch_mlc.frontend.fx.examples import storage_of
from torch_mlc.frontend.fx.graph_edits import graph_modules
from torch_mlc.frontend.fx.origins import op_name
from torch_mlc.torch_private.tensors import pytree
from torch_mlc.torch_private.tracing import scan_op


def close_tracing_gaps(module: fx.GraphModule) -> None:
    for part in graph_modules(module):
        nodes = [node for node in part.graph.nodes if node.op == "call_function"]
        changes = [(node, wrapper) for node in nodes if (wrapper := _wrapper_for(node))]
        for node, wrapper in changes:
            node.target, node.args = wrapper, (node.target, *node.args)
        if changes:
            part.recompile()


def _wrapper_for(node: fx.Node) -> Callable[..., Any] | None:
    name = op_name(node).removeprefix("aten.")
    if name.startswith("_foreach_") and name.endswith("_") and _reads_an_earlier_item(node):
        return _one_by_one
    if node.target is torch.normal and "out" not in node.kwargs:
        return _in_the_means_dtype
    if torch.__version__ < "2.13":
        older = {scan_op: _with_carries_differentiated, F.one_hot: _with_classes_checked}
        return older.get(node.target)
    return None


def _reads_an_earlier_item(node: fx.Node) -> bool:
    """Eager updates the items in turn, and the functional op reads all before it writes any."""
    written: set[int] = set()
    items, *others = (*node.args, *node.kwargs.values())
    for position, item in enumerate(items if isinstance(items, list | tuple) else ()):
        own = (each[position] if isinstance(each, list | tuple) else each for each in others)
        if not written.isdisjoint(map(storage_of, (item, *own))):
            return True
        written.update(filter(None, [storage_of(item)]))
    return False


def _one_by_one(op: Any, items: Any, /, *others: Any, **keywords: Any) -> Any:
    def part(operand: Any, position: int) -> Any:
        is_per_item = isinstance(operand, list | tuple) or getattr(operand, "ndim", 0) > 0
        return operand[position : position + 1] if is_per_item else operand

    for position, item in enumerate(items):
        named = {name: part(operand, position) for name, operand in keywords.items()}
        op([item], *(part(operand, position) for operand in others), **named)
    return items


def _in_the_means_dtype(op: Any, /, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Tracing promotes the mean and the deviation."""
    mean, result = arguments[0] if arguments else keywords["mean"], op(*arguments, **keywords)
    return result.to(mean.dtype) if isinstance(mean, torch.Tensor) else result


def _with_carries_differentiated(
    op: Any, step: Any, carries: Any, /, *rest: Any, **named: Any
) -> Any:
    """A scan passes no gradient from step to step through a carry whose start needs none."""
    operands = pytree.tree_leaves((carries, rest, named))
    if torch.is_grad_enabled() and any(getattr(item, "requires_grad", False) for item in operands):
        carries = [
            x.detach().requires_grad_() if x.is_floating_point() and not x.requires_grad else x
            for x in carries
        ]
    return op(step, carries, *rest, **named)


def _with_classes_checked(op: Any, /, *arguments: Any, **keywords: Any) -> torch.Tensor:
    """Traced, a class that is out of range gives a row of zeros. Looking it up raises an error."""
    classes, result = arguments[0] if arguments else keywords["input"], op(*arguments, **keywords)
    every = torch.arange(result.shape[-1], device=result.device)
    return op(F.embedding(classes, every[:, None]).squeeze(-1), result.shape[-1])
