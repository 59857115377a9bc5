"""The ops that autograd puts in backward graphs."""

import math
from collections.abc import Sequence

from torch_mlc.frontend.decompositions.activations import GELU_CUBIC, GELU_SCALE, sigmoid
from torch_mlc.frontend.decompositions.concatenation import select_scatter, slice_scatter
from torch_mlc.frontend.decompositions.normalization import affine, last_axes, per_channel
from torch_mlc.frontend.decompositions.reductions import average, axes_of, total
from torch_mlc.frontend.decompositions.registry import decomposes, pointwise
from torch_mlc.frontend.metadata import Layout
from torch_mlc.frontend.tensor import Tensor, aten, where

pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("native_dropout_backward")(lambda grad, mask, scale: grad * mask * scale)
pointwise("threshold_backward", exact=True)(lambda grad, x, limit: where(x <= limit, 0, grad))
pointwise("hardsigmoid_backward", exact=True)(lambda grad, x: where(abs(x) < 3, grad / 6, 0))


@pointwise("hardtanh_backward", exact=True)
def hardtanh_backward(grad: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return where((x <= low) | (x >= high), 0, grad)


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


@pointwise("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise("mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = aten("log1p", x.exp()).tanh()
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: Tensor, threshold: Tensor) -> Tensor:
    scaled = x * beta
    return where(scaled > threshold, grad, grad * sigmoid(scaled))


@pointwise("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str) -> Tensor:
    square = x * x
    if approximate == "tanh":
        gate = (GELU_SCALE * (x + GELU_CUBIC * (square * x))).tanh()
        slope = (1 - gate * gate) * (GELU_SCALE * (1 + 3 * GELU_CUBIC * square))
        return grad * (0.5 * (1 + gate) + 0.5 * x * slope)
    density = (-0.5 * square).exp() * (1 / math.sqrt(2 * math.pi))
    return grad * (0.5 * (1 + aten("erf", x * math.sqrt(0.5))) + x * density)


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
    grouped = [batch, groups, channels // groups * area]
    mean, scale = (item.widened().reshape([batch, groups, 1]) for item in (mean, scale))
    grad, normal = grad.widened(), (x.widened().reshape(grouped) - mean) * scale
    scaled = affine(grad, per_channel(weight, x), None).reshape(grouped)
    for_x = (_through_normalization(scaled, normal, [2]) * scale).reshape(x.shape)
    others = [0, *range(2, x.rank)]
    for_weight, for_bias = total(grad * normal.reshape(x.shape), others), total(grad, others)
    return for_x, for_weight.reshape([channels]), for_bias.reshape([channels])


@decomposes("slice_backward")
def slice_backward(out: Layout, grad: Tensor, sizes: object, *position: int) -> Tensor:
    return slice_scatter(out, Tensor(out.shape, out.dtype, 0), grad, *position)


@decomposes("select_backward")
def select_backward(out: Layout, grad: Tensor, sizes: object, dim: int, index: int) -> Tensor:
    return select_scatter(out, Tensor(out.shape, out.dtype, 0), grad, dim, index)
