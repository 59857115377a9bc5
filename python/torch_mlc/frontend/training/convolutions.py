"""Takes a convolution's gradients out of the library call, where a GPU can generate them."""

from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.dtypes import FLOATS_16
from torch_mlc.frontend.fx.traced_ops import Edit, calls, named_arguments, set_argument

aten = torch.ops.aten

_SETTINGS = ("stride", "padding", "dilation")


def split_gradients(backward: fx.GraphModule) -> None:
    for call in calls(backward.graph, aten.convolution_backward.default):
        given = named_arguments(call)
        for position, build in ((0, _for_image), (2, _for_bias)):
            olds = [user for user in call.users if user.args[1] == position]
            if given["output_mask"][position] and olds and (new := build(Edit(call), given)):
                _take_out(call, position, olds, new)
        if not call.users:
            backward.graph.erase_node(call)
    backward.recompile()


def _take_out(call: fx.Node, position: int, olds: list[fx.Node], new: fx.Node) -> None:
    for old in olds:
        Edit(call).replace(old, new)
    if not any(old.users for old in olds):
        for old in olds:
            call.graph.erase_node(old)
        wanted = enumerate(named_arguments(call)["output_mask"])
        set_argument(call, "output_mask", [flag and n != position for n, flag in wanted])
        call.meta["val"] = tuple(
            None if n == position else x for n, x in enumerate(call.meta["val"])
        )


def _for_bias(edit: Edit, given: dict[str, Any]) -> fx.Node:
    """cuDNN does not compute it: eager sums the incoming gradient in a pass of its own. As a
    generated sum it can join the kernel that computes that gradient."""
    gradient = given["grad_output"]
    return edit(aten.sum.dim_IntList, gradient, [0, *range(2, gradient.meta["val"].ndim)])


def _for_image(edit: Edit, given: dict[str, Any]) -> fx.Node | None:
    """With a stride of one, it is a convolution by the filters turned round, and so takes in the
    work after it. So is that of any transposed convolution, by the filters as they are."""
    gradient, weight, groups = given["grad_output"], given["weight"], given["groups"]
    outputs, inputs, *taps = weight.meta["val"].shape
    numbers = [
        *given["stride"],
        *given["padding"],
        *given["dilation"],
        groups,
        outputs,
        inputs,
        *taps,
    ]
    if not all(isinstance(n, int) for n in numbers) or not outputs * inputs:
        return None
    is_depthwise = inputs == 1 and outputs == groups > 1
    if not is_depthwise and weight.meta["val"].dtype not in FLOATS_16:
        return None
    stride, padding, dilation = ((given[name] * len(taps))[: len(taps)] for name in _SETTINGS)
    if given["transposed"]:
        if any(given["output_padding"]):
            return None
    else:
        padding = [d * (n - 1) - p for n, p, d in zip(taps, padding, dilation, strict=True)]
        if max(stride) > 1 or min(padding) < 0:
            return None
        by_group = edit(
            aten.view.default, _dense(edit, weight), [groups, outputs // groups, inputs, *taps]
        )
        turned = edit(aten.transpose.int, by_group, 1, 2)
        turned = edit(aten.flip.default, turned, [*range(3, 3 + len(taps))])
        weight = edit(
            aten.view.default, _dense(edit, turned), [groups * inputs, outputs // groups, *taps]
        )
    settings = stride, padding, dilation, False, [0] * len(taps), groups
    return edit(aten.convolution.default, gradient, weight, None, *settings)


def _dense(edit: Edit, node: fx.Node) -> fx.Node:
    return edit(aten.clone.default, node, memory_format=torch.contiguous_format)
