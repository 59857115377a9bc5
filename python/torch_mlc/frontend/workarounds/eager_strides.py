"""Gives results eager's strides where tracing would not, above all after an in-place op.

AOTAutograd replaces `x.tril_()` by `x = x.tril()`, which is contiguous whatever `x` was. Later
results then have other strides than in eager, a later `view` may fail, and a later `contiguous`
makes no copy, so that a write to it reaches `x`. Only `copy_` is sure to keep the strides.
"""

import operator
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.examples import example_tensor, storage_of, written_storages
from torch_mlc.frontend.fx.origins import op_name
from torch_mlc.frontend.fx.traced_ops import calls
from torch_mlc.torch_private.tensors import (
    is_contiguous_or_false,
    is_non_overlapping_and_dense_or_false,
    version_of,
)

aten = torch.ops.aten

# The in-place ops whose functional forms are traced with strides of their own.
_FORGETFUL = {
    f"{name}_"
    for name in (
        *("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "masked_fill", "put"),
        *("index_add", "index_copy", "index_fill", "index_reduce", "tril", "triu", "renorm"),
        *("addmm", "addbmm", "baddbmm", "addr", "cumsum", "cumprod", "bernoulli"),
        *("copysign", "floor_divide", "mvlgamma", "xlogy"),
    )
}
_INTERPOLATIONS = ("interpolate", "upsample", "upsample_nearest", "upsample_nearest1d")
# These copy or not, by their operand's strides.
_MAY_COPY = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")


def keep_eager_strides(module: fx.GraphModule) -> None:
    """Rewrites a graph that AOTAutograd is about to trace."""
    nodes = [node for node in module.graph.nodes if node.op in ("call_method", "call_function")]
    writes, made = [*filter(_forgets_strides, nodes)], [*filter(_is_contiguous_in_eager, nodes)]
    copies = _copies_of_gapped_arguments(module.graph, nodes)
    for node in copies:
        _pass_through(node, aten.clone.default)
    for node in writes:  # `x.tril_()` becomes `x.copy_(x.clone().tril_())`.
        target = node.args[0]
        with module.graph.inserting_before(node):
            clone = module.graph.call_function(aten.clone.default, (target,))
        clone.meta = dict(node.meta)
        node.update_arg(0, clone)
        _pass_through(node, aten.copy_.default, target)
    for node in made:
        _pass_through(node, aten.contiguous.default)
    if writes or made or copies:
        module.recompile()


def meaning_depends_on_strides(graph: fx.Graph) -> set[int]:
    """The arguments, by position, for which other strides would give other values, and not just
    another layout: a `reshape` is a view or a copy by them, which shows once either is written."""
    written = written_storages(graph.nodes)

    def is_written(node: fx.Node) -> bool:
        tensor = example_tensor(node)
        is_counted = tensor is not None and not tensor.is_inference() and version_of(tensor) > 0
        return is_counted or storage_of(node) in written

    found: set[object] = set()
    for node in graph.nodes:
        name, operands = _name(node), node.all_input_nodes[:1]
        may_copy = name in _MAY_COPY and any(map(is_written, (node, *operands)))
        if may_copy or name.startswith("as_strided"):
            found.update(map(storage_of, operands))
    arguments = enumerate(graph.find_nodes(op="placeholder"))
    return {position for position, node in arguments if storage_of(node) in found - {None}}


def _pass_through(node: fx.Node, op: Any, *before: Any) -> None:
    with node.graph.inserting_after(node):
        new = node.graph.call_function(op)
    node.replace_all_uses_with(new)
    new.args, new.meta = (*before, node), dict(node.meta)


def _name(node: fx.Node) -> str:
    """Empty for a user's own op, which may be called anything."""
    name = op_name(node)
    is_torchs = (getattr(node.target, "__module__", None) or "torch").split(".")[0] == "torch"
    return name.removeprefix("aten.") if is_torchs else ""


def _scrambled(node: Any) -> torch.Tensor | None:
    """The node's tensor, unless that is known to be contiguous."""
    tensor = example_tensor(node)
    if tensor is None or tensor.layout != torch.strided or is_contiguous_or_false(tensor):
        return None
    return tensor


def _forgets_strides(node: fx.Node) -> bool:
    divides = _name(node) in ("div_", "divide_") and node.kwargs.get("rounding_mode") is not None
    is_forgetful = _name(node) in _FORGETFUL or node.target is operator.ifloordiv or divides
    return is_forgetful and bool(node.args) and _scrambled(node.args[0]) is not None


def _copies_of_gapped_arguments(graph: fx.Graph, nodes: list[fx.Node]) -> list[fx.Node]:
    """After any in-place op such an argument is traced as dense, and these could become views."""
    gapped = {
        storage_of(node)
        for node in graph.find_nodes(op="placeholder")
        if (tensor := _scrambled(node)) is not None
        and not is_non_overlapping_and_dense_or_false(tensor)
    } - {None}
    if not gapped:
        return []
    copies = (node for node in nodes if _name(node) in _MAY_COPY and storage_of(node) not in gapped)
    return [node for node in copies if storage_of(node.all_input_nodes[0]) in gapped]


def _is_contiguous_in_eager(node: fx.Node) -> bool:
    """These kernels ignore their operand's strides, which tracing does not know: interpolation
    along one axis, and two of the CPU's."""
    if _name(node) in _INTERPOLATIONS and (result := _scrambled(node)) is not None:
        return result.ndim == 3 and "area" not in (*node.args, *node.kwargs.values())
    if _name(node) not in ("log_sigmoid", "max_pool1d", "_max_pool1d"):
        return False
    result = _scrambled(node)
    if result is None or not result.is_cpu:
        return False
    return _name(node) == "log_sigmoid" or not result.requires_grad


def update_arguments_directly(module: fx.GraphModule) -> None:
    """In the traced graph, lets the op itself update an `x` that is an argument, so that a scatter
    still changes only a part of it. Later readers get a clone, which has the strides of `x`."""
    closing = calls(module.graph, aten.copy_.default)
    writes: list[Any] = [node for node in closing if _updates_argument(*node.args[:2])]
    for write in writes:
        argument, copy = write.args[:2]
        update = copy.args[1]
        clone = update.args[0]
        update.update_arg(0, argument)
        write.update_arg(1, update)
        copy.target, copy.args = aten.clone.default, (update,)
        module.graph.erase_node(clone)
    if writes:
        module.recompile()


def _updates_argument(argument: Any, copy: Any) -> bool:
    if copy.target is not aten.copy.default or copy.args[0] is not argument:
        return False
    update = copy.args[1]
    if update.op != "call_function" or f"{_name(update)}_" not in _FORGETFUL:
        return False
    clone = update.args[0]
    return (
        getattr(clone, "target", None) is aten.clone.default
        and clone.args[0] is argument
        and len(clone.users) == 1
        and update.meta["val"].dtype == copy.meta["val"].dtype
        and update.meta["val"].shape == copy.meta["val"].shape
    )
