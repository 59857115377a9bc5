"""The ops that autograd puts in backward graphs."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_mlc.frontend.decompositions.activations import (
    GELU_CUBIC,
    GELU_SCALE,
    at_bounds,
    at_threshold,
    normal_share,
    sigmoid,
)
from torch_mlc.frontend.decompositions.concatenation import (
    concatenate,
    diag_embed,
    select_scatter,
    slice_scatter,
)
from torch_mlc.frontend.decompositions.gathers import gather
from torch_mlc.frontend.decompositions.normalization import affine, last_axes, per_channel
from torch_mlc.frontend.decompositions.ordered_sums import sums_at
from torch_mlc.frontend.decompositions.reductions import average, axes_of, count, total
from torch_mlc.frontend.decompositions.registry import (
    Declined,
    axis_of,
    decomposes,
    operand,
    pointwise,
)
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import Operand, Tensor, aten, where

pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("native_dropout_backward")(lambda grad, mask, scale: grad * mask * scale)
pointwise("hardsigmoid_backward", exact=True)(lambda grad, x: where(abs(x) < 3, grad / 6, 0))


@pointwise("hardswish_backward", exact=True)
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    return where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad))


@pointwise("hardshrink_backward softshrink_backward", exact=True)
def shrink_backward(grad: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return where(abs(x) <= limit, 0, grad)


@decomposes("log_sigmoid_backward", takes_empty=True)
def log_sigmoid_backward(out: Layout, grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return grad.widened() * sigmoid(-x.widened())


@pointwise("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    return where(x > 0, grad, grad * slope), where(x > 0, 0, grad * x)


@decomposes("glu_backward")
def glu_backward(out: Layout, grad: Tensor, x: Tensor, dim: int) -> Tensor:
    axis = axis_of(dim, x.rank)
    half = grad.shape[axis]
    gate = sigmoid(x.narrow(axis, half, half).widened())
    through = grad.widened() * gate
    return concatenate([through, through * x.narrow(axis, 0, half).widened() * (1 - gate)], axis)


@decomposes("threshold_backward", is_pointwise=True)
def threshold_backward(out: Layout, grad: Tensor, x: Tensor, limit: Operand) -> Tensor:
    x, limit = at_threshold(x, limit)
    return where(x <= limit, 0, operand(grad, out.dtype, exact=True))


@decomposes("hardtanh_backward", is_pointwise=True)
def hardtanh_backward(out: Layout, grad: Tensor, x: Tensor, low: Operand, high: Operand) -> Tensor:
    x, low, high = at_bounds(x, low, high, rounds=False)
    return where((x <= low) | (x >= high), 0, operand(grad, out.dtype, exact=True))


@pointwise("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: Tensor, is_result: Tensor) -> Tensor:
    return where(x > 0, grad, grad * slope)


@pointwise("elu_backward")
def elu_backward(
    grad: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor, is_result: Tensor, x: Tensor
) -> Tensor:
    floor = alpha * scale
    slope = x + floor if is_result.literal else floor * (x * input_scale).exp()
    return where(x <= 0, grad * input_scale * slope, grad * scale)


@pointwise("silu_backward", fast_math=True)
def silu_backward(grad: Tensor, x: Tensor, fast_math: bool) -> Tensor:
    gate = sigmoid(x, fast_math)
    return grad * gate * (1 + x * (1 - gate))


@pointwise("mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = aten("log1p", x.exp()).tanh()
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
    scaled = x * beta
    return where(scaled > threshold, grad, grad * sigmoid(scaled))


@pointwise("gelu_backward", fast_math=True)
def gelu_backward(grad: Tensor, x: Tensor, approximate: str, fast_math: bool) -> Tensor:
    square = x * x
    if approximate == "tanh":
        gate = sigmoid(x * (2 * GELU_SCALE + 2 * GELU_SCALE * GELU_CUBIC * square), fast_math)
        slope = 2 * GELU_SCALE + 6 * GELU_SCALE * GELU_CUBIC * square
        return grad * gate * (1 + x * (1 - gate) * slope)
    density = (-0.5 * square).exp(fast_math) * (1 / math.sqrt(2 * math.pi))
    return grad * (normal_share(x, fast_math) + x * density)


@decomposes("_softmax_backward_data")
def softmax_backward(out: Layout, grad: Tensor, y: Tensor, dim: int, dtype: object) -> Tensor:
    grad, y = grad.widened(), y.widened()
    return y * (grad - total(grad * y, axes_of(y, dim)))


@decomposes("_log_softmax_backward_data")
def log_softmax_backward(out: Layout, grad: Tensor, y: Tensor, dim: int, dtype: object) -> Tensor:
    grad = grad.widened()
    return grad - y.widened().exp() * total(grad, axes_of(y, dim))


def _through_normalization(grad: Tensor, normal: Tensor, axes: Sequence[int]) -> Tensor:
    """Takes away what only moves the mean or the variance, since normalising undoes that."""
    return grad - average(grad, axes) - normal * average(grad * normal, axes)


@decomposes("native_layer_norm_backward")
def layer_norm_backward(
    out: Layout,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    grad, scale = grad.widened(), scale.widened()
    inner = last_axes(x, shape)
    normal = (x.widened() - mean.widened()) * scale
    scaled = affine(grad, weight, None)
    for_x = _through_normalization(scaled, normal, inner) * scale
    outer = range(inner.start)
    return for_x, total(grad * normal, outer).reshape(shape), total(grad, outer).reshape(shape)


@decomposes("_fused_rms_norm_backward")
def rms_norm_backward(
    out: Layout,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    scale: Tensor,
    weight: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor]:
    grad, scale = grad.widened(), scale.widened()
    inner = last_axes(x, shape)
    normal = x.widened() * scale
    scaled = affine(grad, weight, None)
    for_x = (scaled - normal * average(scaled * normal, inner)) * scale
    return for_x, total(grad * normal, range(inner.start)).reshape(shape)


@decomposes("native_group_norm_backward")
def group_norm_backward(
    out: Layout,
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    # One pass sums over each channel's area. All other sums are of those, and small.
    each, space = channels // groups, range(2, x.rank)

    def spread(of_groups: Tensor) -> Tensor:
        return of_groups.reshape([batch, groups]).view(x.shape, lambda i: (i[0], i[1] // each))

    def group_means(sums: Tensor) -> Tensor:
        scaled = affine(sums, per_channel(weight, sums), None).reshape([batch, groups, each])
        return spread(total(scaled, [2]) / (each * area))

    grad, factor = grad.widened(), spread(scale.widened())
    normal = (x.widened() - spread(mean.widened())) * factor
    plain, along = (total(y, space) if space else y for y in (grad, grad * normal))
    scaled = affine(grad, per_channel(weight, x), None)
    for_x = (scaled - group_means(plain) - normal * group_means(along)) * factor
    return for_x, total(along, [0]).reshape([channels]), total(plain, [0]).reshape([channels])


@decomposes("native_batch_norm_backward", takes_empty=True)
def batch_norm_backward(
    out: Layout,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor | None,
    scale: Tensor | None,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Outside training, the saved statistics are empty."""
    if not x.numel:
        raise Declined("an operand is empty")
    grad, x = grad.widened(), x.widened()
    if not training:
        assert running_variance is not None
        mean, scale = running_mean, (running_variance.widened().to(x.dtype) + eps).rsqrt()
    assert mean is not None and scale is not None
    channels, others = x.shape[1], [0, *range(2, x.rank)]
    mean, scale = (
        item.widened().to(x.dtype).reshape([channels, *[1] * (x.rank - 2)])
        for item in (mean, scale)
    )
    normal = (x - mean) * scale
    for_weight, for_bias = total(grad * normal, others), total(grad, others)
    if training:
        grad = grad - for_bias / count(x, others) - normal * (for_weight / count(x, others))
    for_x = grad * affine(scale, per_channel(weight, x), None)
    return for_x, for_weight.reshape([channels]), for_bias.reshape([channels])


@decomposes("batch_norm_backward", takes_empty=True)
def batch_norm_backward_with_workspace(out: Layout, *arguments: Any) -> tuple[Tensor, ...]:
    return batch_norm_backward(out, *arguments[:-1])


@decomposes("embedding_dense_backward")
def embedding_backward(
    out: Layout, grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    """Sums in f32, as eager does on a GPU."""
    grad = grad.widened().reshape([indices.numel, out.shape[1]])
    indices = indices.to(torch.int64).reshape([indices.numel])
    if by_frequency:
        ones = Tensor(indices.shape, torch.int32, 1)
        uses = gather(sums_at(ones, indices, out.shape[0]), indices.shape, [indices])
        grad /= uses.to(grad.dtype).reshape([indices.numel, 1])
    if padding >= 0:
        grad = where(indices.ne(padding).reshape([indices.numel, 1]), grad, 0)
    return sums_at(grad, indices, out.shape[0])


@decomposes("slice_backward")
def slice_backward(out: Layout, grad: Tensor, sizes: object, *position: int) -> Tensor:
    return slice_scatter(out, Tensor(out.shape, out.dtype, 0), grad, *position)


@decomposes("diagonal_backward")
def diagonal_backward(out: Layout, grad: Tensor, sizes: object, *position: int) -> Tensor:
    return diag_embed(out, grad, *position)


@decomposes("select_backward")
def select_backward(out: Layout, grad: Tensor, sizes: object, dim: int, index: int) -> Tensor:
    return select_scatter(out, Tensor(out.shape, out.dtype, 0), grad, dim, index)
