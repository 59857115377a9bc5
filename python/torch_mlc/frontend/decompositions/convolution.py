"""Convolution and its gradients, each as one op. Passes decide how they are computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.frontend.decompositions.normalization import affine, per_channel
from torch_mlc.frontend.decompositions.reductions import total
from torch_mlc.frontend.decompositions.registry import Declined, decomposes
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.fx.sizes import fixed, is_fixed
from torch_mlc.frontend.tensors.contraction import summable
from torch_mlc.frontend.tensors.tensor import Tensor, builtin_type
from torch_mlc.ir import builder
from torch_mlc.ir.buffers import buffer_attr


class _Settings(NamedTuple):
    """With a number for each axis."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    tf32: bool

    @staticmethod
    def of(filters: Tensor, lists: Sequence[Sequence[int]], groups: int, tf32: bool) -> "_Settings":
        fixed(math.prod(filters.shape[2:]))
        stride, padding, dilation = (_for_each_axis(given, filters) for given in lists)
        return _Settings(stride, padding, dilation, fixed(groups), tf32)

    def attributes(self) -> dict[str, ir.Attribute]:
        lists = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        found = {name: builder.integers_attr(numbers) for name, numbers in lists.items()}
        found["groups"] = builder.integer_attr(self.groups)
        return found | ({"tf32": ir.UnitAttr.get()} if self.tf32 else {})


def _for_each_axis(given: Sequence[int], filters: Tensor) -> list[int]:
    return [*map(fixed, (tuple(given) * filters.rank)[: filters.rank - 2])]


@decomposes("convolution.default", takes_empty=True)
def convolution(
    out: Layout,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    *,
    tf32: bool,
) -> Tensor:
    if not x.numel:
        zeros = Tensor(out.shape, x.dtype, 0).widened()
        return affine(zeros, None, per_channel(bias, zeros))
    settings = _Settings.of(weight, (stride, padding, dilation), groups, tf32)
    extra = _for_each_axis(output_padding, weight) if is_transposed else None
    return _convolved(out, summable(x), weight, bias, settings, extra)


def _convolved(
    out: Layout,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    settings: _Settings,
    output_padding: Sequence[int] | None,
) -> Tensor:
    attributes = settings.attributes()
    attributes["buffer"] = buffer_attr(replace(out, dtype=x.dtype).spec())
    if output_padding is not None:
        attributes["output_padding"] = builder.integers_attr(output_padding)
    operands = [
        [each.to(x.dtype).builtin] if each is not None else [] for each in (x, weight, bias)
    ]
    op = builder.segmented(
        "mlc.convolution", operands, [builtin_type(out.shape, x.dtype)], attributes
    )
    return Tensor(out.shape, x.dtype, op.result)


@decomposes("convolution_backward.default")
def convolution_backward(
    out: Layout,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: object,
    *,
    tf32: bool,
) -> Sequence[Callable[[], Tensor]]:
    """A convolution and its transpose are each other's gradient."""
    settings = _Settings.of(weight, (stride, padding, dilation), groups, tf32)
    extras = zip(_for_each_axis(output_padding, weight), settings.stride, strict=True)
    if is_transposed and any(extra >= step for extra, step in extras):
        raise Declined("its output is padded by a whole stride")

    def for_image() -> Tensor:
        if is_transposed:
            return _convolved(out, grad, weight, None, settings, None)
        return _transposed(out, grad, weight, settings)

    def for_filters() -> Tensor:
        image, result = (grad, x) if is_transposed else (x, grad)
        attributes = settings.attributes()
        if len(out.shape) > 3 and out.order[-1] == 1:
            attributes["channels_last"] = ir.UnitAttr.get()
        operands = [each.builtin for each in (image, weight, result)]
        summed = builder.value("mlc.filters_gradient", operands, operands[1].type, **attributes)
        return Tensor(weight.shape, weight.dtype, summed)

    def for_bias() -> Tensor:
        return total(grad.widened(), [0, *range(2, grad.rank)]).reshape(grad.shape[1:2])

    return for_image, for_filters, for_bias


def _transposed(out: Layout, grad: Tensor, weight: Tensor, settings: _Settings) -> Tensor:
    """Its output padding is the pixels that the forward pass's last stride left over. Where their
    number is symbolic, the most that there can be are computed."""
    extras, pixels = [], []
    for size, count, taps, step, pad, gap in zip(
        out.shape[2:], grad.shape[2:], weight.shape[2:], *settings[:3], strict=True
    ):
        reached = (count - 1) * step + gap * (taps - 1) + 1 - 2 * pad
        is_known = step == 1 or is_fixed(size, reached)
        extras.append(size - reached if is_fixed(size, reached) else step - 1)
        pixels.append(size if is_known else reached + step - 1)
    whole = Layout.dense(out.dtype, (*out.shape[:2], *pixels), out.order)
    return _convolved(whole, grad, weight, None, settings, extras).view(out.shape, lambda i: i)
