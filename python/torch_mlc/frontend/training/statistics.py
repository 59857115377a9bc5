"""Splits log-softmax and the norms into a reduction and pointwise work.

The backward pass can then keep a few numbers for each row, and compute the rest again.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.decompositions import is_pointwise
from torch_mlc.frontend.fx.dtypes import FLOATS_16
from torch_mlc.frontend.fx.library_ops import is_view, viewed_node
from torch_mlc.frontend.fx.matmul_ops import is_matmul
from torch_mlc.frontend.fx.metadata import hinted_elements, is_plain_tensor
from torch_mlc.frontend.fx.traced_ops import (
    Edit,
    calls,
    named_arguments,
    set_argument,
    without_aliases,
)
from torch_mlc.frontend.training.ops import CROSS_ENTROPY_BACKWARD, SOFTMAX_STATISTICS

aten = torch.ops.aten

_LAYER_NORM = aten.native_layer_norm.default
_IS_FACTOR = "mlc_is_normalized_factor"
# The memory of a smaller one is not worth the launch that it may take to compute it again.
_MIN_IN_FACTOR = 1 << 22
_LOSS_GRADIENTS = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)


def split_log_softmaxes(graph: fx.Graph) -> None:
    """Cross entropy then stores no log-softmax, and its gradient is one pointwise op."""
    statistics: dict[fx.Node, list[fx.Node]] = {}
    for gradient in calls(graph, aten._log_softmax_backward_data.default):
        logs = without_aliases(gradient.args[1])
        if logs.target is not aten._log_softmax.default or not _is_plain(logs):
            continue
        if logs not in statistics:
            edit = Edit(logs)
            statistics[logs] = edit.parts(edit(SOFTMAX_STATISTICS, *logs.args[:2]))
        _join_with_loss(gradient, logs, statistics[logs])
    for logs, (maximum, lse) in statistics.items():
        edit = Edit(logs)
        shifted = edit(aten.sub.Tensor, logs.args[0], maximum)
        edit.replace(logs, edit(aten.sub.Tensor, shifted, lse))


def _is_plain(node: fx.Node) -> bool:
    value = node.meta["val"]
    return is_plain_tensor(value) and value.ndim > 0 and 0 not in _fixed(value.shape)


def _fixed(sizes: torch.Size) -> list[int]:
    return [size for size in sizes if isinstance(size, int)]


def _join_with_loss(gradient: fx.Node, logs: fx.Node, statistics: list[fx.Node]) -> None:
    """The sum over a row of the loss's gradient is its one nonzero element."""
    loss: Any = gradient.args[0]
    # Under autocast, only the loss may be in f32.
    if loss.target is aten._to_copy.default and loss.args[0].meta["val"].dtype == torch.float32:
        loss = loss.args[0] if loss.meta["val"].dtype in FLOATS_16 else loss
    x, dim, widens = logs.args
    assert isinstance(x, fx.Node) and isinstance(dim, int)
    rank = x.meta["val"].ndim
    if loss.target not in _LOSS_GRADIENTS or widens or dim % rank != min(1, rank - 1):
        return
    grad, _, *others, ignored, total_weight = loss.args
    if isinstance(ignored, int):
        edit, settings = Edit(gradient), (*others, ignored, total_weight, _comes_from_half(x))
        edit.replace(gradient, edit(CROSS_ENTROPY_BACKWARD, grad, x, *statistics, *settings))


def _comes_from_half(x: fx.Node) -> bool:
    source = viewed_node(x)
    if source.target is aten._to_copy.default:
        source = source.all_input_nodes[0]
    return any(getattr(node.meta["val"], "dtype", None) in FLOATS_16 for node in (x, source))


def drop_running_statistics(graph: fx.Graph) -> None:
    """In training, a batch norm's gradient is given them but reads neither."""
    for gradient in calls(graph, aten.native_batch_norm_backward.default):
        if named_arguments(gradient)["train"] is True:
            set_argument(gradient, "running_mean", None)
            set_argument(gradient, "running_var", None)


def split_norms(graph: fx.Graph) -> None:
    """Only where the result would be saved: for the gradient of an activation that follows, or
    after a large layer norm for that of a matmul's weight."""
    for node in calls(graph, *_NORMS):
        parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
        if not {0, 1, 2} <= parts.keys() or not _is_plain(parts[0]):
            continue
        result, mean, scale = parts[0], parts[1], parts[2]
        is_large = hinted_elements(result) >= _MIN_IN_FACTOR
        is_factor = is_large and node.target is _LAYER_NORM and _meets_matmul(result)
        # The CPU's kernels round their statistics to half precision.
        if (is_factor or _meets_activation(result)) and mean.meta["val"].dtype not in FLOATS_16:
            result.prepend(mean)
            result.prepend(scale)
            edit = Edit(result)
            if (operands := _NORMS[node.target](edit, node.args, mean, scale)) is not None:
                normalized = _normalized(edit, node.args[0], *operands)
                normalized.meta[_IS_FACTOR] = is_factor
                edit.replace(result, normalized)


def is_normalized_factor(node: fx.Node) -> bool:
    """Whether it is a layer norm's result that a matmul reads. The norm's gradient needs all that
    it is computed from, and that kernel often stores it too."""
    while _is_same_numbers(node):
        node = node.all_input_nodes[0]
    return node.meta.get(_IS_FACTOR, False)


def _is_same_numbers(node: fx.Node) -> bool:
    return is_view(node) or node.target is aten._to_copy.default


def _meets_matmul(node: fx.Node) -> bool:
    return any(
        _meets_matmul(user) if _is_same_numbers(user) else is_matmul(user) for user in node.users
    )


def _meets_activation(node: fx.Node) -> bool:
    return any(
        _meets_activation(user)
        if is_view(user)
        else is_pointwise(user.target) and user.target is not aten.add.Tensor
        for user in node.users
    )


def _normalized(edit: Edit, x: Any, mean: Any, scale: Any, weight: Any, bias: Any) -> fx.Node:
    result = edit(aten.mul.Tensor, edit(aten.sub.Tensor, x, mean), scale)
    result = result if weight is None else edit(aten.mul.Tensor, result, weight)
    return result if bias is None else edit(aten.add.Tensor, result, bias)


def _of_layers(edit: Edit, arguments: Any, mean: fx.Node, scale: fx.Node) -> list[Any]:
    return [mean, scale, *arguments[2:4]]


def _of_batches(edit: Edit, arguments: Any, mean: fx.Node, scale: fx.Node) -> list[Any] | None:
    x, weight, bias, *_, is_training, _, _ = arguments
    return _along_channels(edit, x, mean, scale, weight, bias) if is_training else None


def _of_groups(edit: Edit, arguments: Any, mean: fx.Node, scale: fx.Node) -> list[Any] | None:
    x, weight, bias, _, channels, _, groups, _ = arguments
    if not isinstance(channels, int):
        return None

    def repeated(statistic: fx.Node) -> fx.Node:
        column = edit(aten.unsqueeze.default, statistic, 2)
        copies = edit(aten.repeat.default, column, [1, 1, channels // groups])
        return edit(aten.view.default, copies, [-1, channels])

    return _along_channels(edit, x, repeated(mean), repeated(scale), weight, bias)


def _along_channels(edit: Edit, x: fx.Node, *tensors: Any) -> list[Any]:
    for _ in range(x.meta["val"].ndim - 2):
        tensors = tuple(t and edit(aten.unsqueeze.default, t, -1) for t in tensors)
    return list(tensors)


# For each norm, its mean, scale, weight and bias, shaped so that they broadcast against its input.
_NORMS: dict[Any, Callable[[Edit, Any, fx.Node, fx.Node], list[Any] | None]] = {
    _LAYER_NORM: _of_layers,
    aten.native_group_norm.default: _of_groups,
    aten._native_batch_norm_legit_functional.default: _of_batches,
    aten._native_batch_norm_legit.no_stats: _of_batches,
}
