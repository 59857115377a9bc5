"""Keeps a linear layer that only feeds a cross entropy from storing all its logits.

The rows are taken in chunks. While a chunk's logits exist, the forward pass also computes the
layer's gradients, as if the loss's own were one. The backward pass scales those, the weight's in
its last matmul's epilogue. So no matmul is repeated.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from torch_mlc.frontend.decompositions.losses import NONE
from torch_mlc.frontend.fx.metadata import is_plain_tensor
from torch_mlc.frontend.fx.traced_ops import Edit, calls, without_aliases
from torch_mlc.frontend.training.ops import (
    ADD_PRODUCT,
    BESIDE,
    CROSS_ENTROPY_BACKWARD,
    PARTIAL_SUM,
    SOFTMAX_STATISTICS,
)
from torch_mlc.indexing import ceil_div, round_up

aten = torch.ops.aten

# More chunks save memory, but their smaller matmuls are slower.
_CHUNKS, _ROW_MULTIPLE, _ALIGNED = 4, 128, 8
_MIN_BYTES = 256 << 20
# A gradient in f16 would underflow before the loss's scale reached it.
_DTYPES = (torch.bfloat16, torch.float32)
_SAME_NUMBERS = (aten.view.default, aten._unsafe_view.default, aten._to_copy.default)


class _Chunk(NamedTuple):
    inputs: fx.Node
    gradient: fx.Node
    """Of its logits."""


_Step = Callable[[Edit, _Chunk, fx.Node | None], fx.Node]
"""From a chunk, and a gradient's sum so far, to the next."""


class _Head(NamedTuple):
    linear: Any
    loss: Any
    gradient: Any
    """The logits'."""
    for_inputs: list[fx.Node]
    sums: dict[fx.Node, _Step]
    """The gradients of the weight and of the bias."""


def chunk_linear_losses(graph: fx.Graph, generates_matmuls: bool) -> None:
    """After `split_log_softmaxes`, and with no dead code."""
    for gradient in calls(graph, CROSS_ENTROPY_BACKWARD):
        if (found := _head_of(gradient)) is not None and _gains(found, generates_matmuls):
            _rewrite(found)


def _head_of(gradient: Any) -> _Head | None:
    _, logits, maximum, lse, _, _, reduction, _, total_weight, _ = gradient.args
    linear, loss = _source(logits), without_aliases(total_weight).args[:1]
    if not loss or loss[0].target is not aten.nll_loss_forward.default or reduction == NONE:
        return None
    is_linear = linear.target in (aten.mm.default, aten.addmm.default) and not linear.kwargs
    if not is_linear or not _is_large(linear) or _shape(logits) != _shape(linear):
        return None
    if linear.target is aten.addmm.default and _shape(linear.args[0]) != _shape(linear)[1:]:
        return None
    shifted = _subtracted_from(_source(loss[0].args[0]), lse)
    if _subtracted_from(shifted, maximum) is not logits:
        return None
    head = _Head(linear, loss[0], gradient, [], {})
    readers = _readers(gradient)
    if not all(_note_gradient(head, reader) for reader in readers):
        return None
    return head if _serves_only(linear, {head.loss, *readers}) else None


def _gains(head: _Head, generates_matmuls: bool) -> bool:
    """The weight's gradient is summed in f32. Rounded after each chunk, it would be far off where
    the chunks cancel. Unless it is much smaller than the logits, it would only take their place."""
    if all(step is _add_rows for step in head.sums.values()):
        return True
    logits, weight = head.linear.meta["val"], head.linear.args[-1].meta["val"]
    # A library's matmul would round its sums.
    can_sum = generates_matmuls or logits.dtype == torch.float32
    return can_sum and 2 * weight.numel() * torch.float32.itemsize <= logits.nbytes


def _shape(node: Any) -> tuple[Any, ...]:
    """A symbolic size is None."""
    return tuple(n if isinstance(n, int) else None for n in node.meta["val"].shape)


def _is_large(linear: Any) -> bool:
    value = linear.meta["val"]
    is_fixed = None not in (*_shape(linear), *_shape(linear.args[-1]))
    return (
        is_fixed
        and is_plain_tensor(value)
        and value.dtype in _DTYPES
        and value.nbytes >= _MIN_BYTES
    )


def _keeps_numbers(node: Any) -> bool:
    if node.target not in _SAME_NUMBERS:
        return False
    before, after = node.args[0].meta["val"], node.meta["val"]
    return before.device == after.device and {before.dtype, after.dtype} <= {*_DTYPES}


def _source(node: Any) -> Any:
    """Before reshapes, and casts that round nothing."""
    while _keeps_numbers(node) and node.meta["val"].itemsize >= node.args[0].meta["val"].itemsize:
        node = node.args[0]
    return node


def _subtracted_from(node: Any, term: fx.Node) -> Any:
    """`x` of `x - term`, which may have been rounded."""
    while node is not None and node.target is aten._to_copy.default and _keeps_numbers(node):
        node = node.args[0]
    is_difference = node is not None and node.target is aten.sub.Tensor and not node.kwargs
    return node.args[0] if is_difference and node.args[1] is term else None


def _readers(node: fx.Node) -> list[Any]:
    """After reshapes, casts and transpositions."""
    passes = (aten.t.default,)
    return [
        reader
        for user in node.users
        for reader in (_readers(user) if _keeps_numbers(user) or user.target in passes else [user])
    ]


def _is(node: Any, other: Any, transposed: bool) -> bool:
    """Whether it is the other matrix, or its transpose."""
    (first, flips), (second, also_flips) = map(_untransposed, (node, other))
    return first is second and (flips + also_flips) % 2 == transposed


def _untransposed(node: Any) -> tuple[Any, int]:
    flips = 0
    while (node := without_aliases(node)).target is aten.t.default:
        node, flips = node.args[0], flips + 1
    return node, flips


def _note_gradient(head: _Head, reader: Any) -> bool:
    """Whether the reader is one of the layer's gradients, as autograd spells those."""
    *_, inputs, weight = head.linear.args

    def is_gradient(node: Any, transposed: bool = False) -> bool:
        matrix, flips = _untransposed(node)
        whole = matrix
        while _keeps_numbers(whole) and whole.meta["val"].itemsize >= matrix.meta["val"].itemsize:
            whole = whole.args[0]
        is_alike = _shape(matrix) == _shape(head.linear) and matrix.meta["val"].dtype == dtype
        return whole is head.gradient and is_alike and flips % 2 == transposed

    left, *rest = reader.args
    dtype = head.linear.meta["val"].dtype
    if reader.target is aten.sum.dim_IntList:
        if not is_gradient(left) or rest != [[0], True] or reader.kwargs:
            return False
        head.sums[reader] = _add_rows
    elif reader.target is not aten.mm.default:
        return False
    elif is_gradient(left) and _is(rest[0], weight, transposed=True):
        head.for_inputs.append(reader)
    elif is_gradient(left, transposed=True) and _is(rest[0], inputs, transposed=False):
        head.sums[reader] = lambda edit, c, total: _add_product(edit, c.gradient, c.inputs, total)
    elif _is(left, inputs, transposed=True) and is_gradient(rest[0]):
        head.sums[reader] = lambda edit, c, total: _add_product(edit, c.inputs, c.gradient, total)
    else:
        return False
    return True


def _add_rows(edit: Edit, chunk: _Chunk, total: fx.Node | None) -> fx.Node:
    own = edit(aten.sum.dim_IntList, chunk.gradient, [0], True, dtype=torch.float32)
    # Or else the sums of several chunks would share a kernel, and keep those chunks alive for it.
    return edit.stored(own if total is None else edit(aten.add.Tensor, total, own))


def _add_product(edit: Edit, left: fx.Node, right: fx.Node, total: fx.Node | None) -> fx.Node:
    return edit(ADD_PRODUCT, total, edit(aten.t.default, left), right)


def _serves_only(linear: fx.Node, ends: set[fx.Node]) -> bool:
    """Otherwise the logits are needed whole. Checkpointing has its own way to do without them."""
    seen, pending = {linear, *ends}, [linear]
    while pending:
        new = pending.pop().users.keys() - seen
        seen |= new
        pending += new
    return not any(node.op == "output" or "ac_graph_id" in node.meta for node in seen)


def _rewrite(head: _Head) -> None:
    edit, (*bias, inputs, weight) = Edit(head.loss), head.linear.args
    _, target, classes, reduction, ignored = head.loss.args
    rows, columns = _shape(head.linear)
    classes = classes and edit(aten._to_copy.default, classes, dtype=torch.float32)
    one = edit(aten.new_ones.default, inputs, [], dtype=torch.float32)

    def loss_of(logs: fx.Node) -> list[fx.Node]:
        """From the log of each row's probability of its target."""
        alike = edit(aten.expand.default, logs, [rows, columns])
        return edit.parts(edit(head.loss.target, alike, target, classes, reduction, ignored))

    _, total_weight = loss_of(one)
    settings = classes and _padded(edit, classes), reduction, ignored, total_weight
    length = round_up(ceil_div(rows, _CHUNKS), _ROW_MULTIPLE)
    logs, for_inputs = [], []
    by_class = _padded(edit, edit(aten.t.default, weight))
    bias, weight = [_padded(edit, each) for each in bias], edit(aten.t.default, by_class)
    sums: dict[fx.Node, Any] = dict.fromkeys(head.sums)
    for start in range(0, rows, length):
        x, own = (_rows(edit, n, start, length) for n in (inputs, target))
        log, stored = _log_and_gradient(
            edit, edit(head.linear.target, *bias, x, weight), columns, own, one, settings
        )
        logs.append(log)
        chunk = _Chunk(
            x, edit.in_memory(stored, (_shape(x)[0], columns), stored.meta["val"].stride())
        )
        if head.for_inputs:
            for_inputs.append(edit(aten.mm.default, stored, by_class))
        is_last = start + length >= rows
        late = {node for node, step in head.sums.items() if is_last and step is not _add_rows}
        sums |= {n: step(edit, chunk, sums[n]) for n, step in head.sums.items() if n not in late}
    if for_inputs:
        sums |= dict.fromkeys(head.for_inputs, edit(aten.cat.default, for_inputs))
    loss, _ = loss_of(edit(aten.cat.default, logs))
    saved = [*filter(None, sums.values()), *[stored] * bool(late)]
    for node in saved:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    for node in filter(None, map(sums.get, late)):
        node.meta[PARTIAL_SUM] = True
    results = edit(BESIDE, loss, saved), total_weight
    for user in [*head.loss.users]:
        edit.replace(user, results[user.args[1]])
    for old, total in sums.items():
        later = Edit(old)
        unscaled = total
        if old in late:
            unscaled = head.sums[old](later, chunk, total)
            unscaled.meta["partitioner_tag"] = "must_be_in_backward"
        wide = later(aten._to_copy.default, unscaled, dtype=torch.float32)
        later.replace(old, later(aten.mul.Tensor, wide, head.gradient.args[0]))


def _rows(edit: Edit, tensor: fx.Node, start: int, count: int) -> fx.Node:
    """A kernel is given their address, and so serves all the chunks."""
    return edit.stored(edit(aten.slice.Tensor, tensor, 0, start, start + count))


def _padded(edit: Edit, by_class: fx.Node) -> fx.Node:
    """With classes of zeros, since kernels read and write only aligned rows of logits quickly."""
    count, *others = _shape(by_class)
    if count % _ALIGNED == 0:
        return by_class
    widths = [0, 0] * len(others) + [0, -count % _ALIGNED]
    return edit.stored(edit(aten.constant_pad_nd.default, by_class, widths))


def _log_and_gradient(
    edit: Edit, logits: Any, classes: int, target: fx.Node, one: fx.Node, settings: Sequence[Any]
) -> tuple[fx.Node, fx.Node]:
    """The log of each row's probability of its target, and the logits' gradient. One kernel gives
    both. Only the first `classes` columns count."""
    dtype, device, count = logits.meta["val"].dtype, logits.meta["val"].device, _shape(logits)[1]
    logits = edit(aten._to_copy.default, logits, dtype=torch.float32)
    columns = edit(aten.arange.default, count, dtype=torch.int32, device=device)
    if count > classes:
        logits = edit(
            aten.masked_fill.Scalar, logits, edit(aten.ge.Scalar, columns, classes), -math.inf
        )
    maximum, lse = edit.parts(edit(SOFTMAX_STATISTICS, logits, 1))
    # As a sum, this joins the row's other reductions. A gather would keep the logits for later.
    own = edit(aten._to_copy.default, edit(aten.unsqueeze.default, target, 1), dtype=torch.int32)
    others = edit(aten.masked_fill.Scalar, logits, edit(aten.ne.Tensor, columns, own), 0)
    shifted = edit(aten.sub.Tensor, edit(aten.sum.dim_IntList, others, [1], True), maximum)
    is_half = dtype != torch.float32
    gradient = edit(CROSS_ENTROPY_BACKWARD, one, logits, maximum, lse, target, *settings, is_half)
    return edit(aten.sub.Tensor, shifted, lse), edit(aten._to_copy.default, gradient, dtype=dtype)
