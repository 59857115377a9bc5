"""Loss functions."""

from collections.abc import Callable
from typing import Any

import torch

from torch_mlc.frontend.decompositions.gathers import gather
from torch_mlc.frontend.decompositions.reductions import average, total
from torch_mlc.frontend.decompositions.registry import decomposes, operand
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import Tensor, aten, iota, maximum, minimum, where

# ATen's `Reduction`.
NONE, MEAN, SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return (average if reduction == MEAN else total)(losses, range(losses.rank)).reshape([])


def _pointwise_loss(name: str, loss: Callable[..., Tensor]) -> None:
    @decomposes(name)
    def rule(out: Layout, x: Tensor, target: Tensor, reduction: int, *settings: Any) -> Tensor:
        x, target = operand(x, out.dtype), operand(target, out.dtype)
        return _reduced(loss(x, target, *settings), reduction)


def _squared_error(x: Tensor, target: Tensor) -> Tensor:
    error = x - target
    return error * error


def _smooth_l1(x: Tensor, target: Tensor, beta: float) -> Tensor:
    error = abs(x - target)
    return where(error < beta, 0.5 * error * error / beta, error - 0.5 * beta)


def _huber(x: Tensor, target: Tensor, delta: float) -> Tensor:
    error = abs(x - target)
    return where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))


_pointwise_loss("mse_loss", _squared_error)
_pointwise_loss("smooth_l1_loss", _smooth_l1)
_pointwise_loss("huber_loss", _huber)
_pointwise_loss("soft_margin_loss", lambda x, target: aten("log1p", (-x * target).exp()))


@decomposes("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    out: Layout,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    positive_weight: Tensor | None,
    reduction: int,
) -> Tensor:
    x, target = operand(x, out.dtype), operand(target, out.dtype)
    log_sigmoid = minimum(x, 0) - aten("log1p", (-abs(x)).exp())
    if positive_weight is not None:
        log_sigmoid *= (operand(positive_weight, out.dtype) - 1) * target + 1
    losses = (1 - target) * x - log_sigmoid
    return _reduced(losses if weight is None else losses * operand(weight, out.dtype), reduction)


def _targets(x: Tensor, target: Tensor, ignored: int) -> tuple[int, Tensor, Tensor]:
    """The axis of the classes, each sample's class, and whether the sample counts."""
    axis = min(1, x.rank - 1)
    target = target.to(torch.int64).reshape([1 if a == axis else n for a, n in enumerate(x.shape)])
    counts = target.ne(ignored)
    return axis, where(counts, target, 0), counts


def _weights(x: Tensor, weight: Tensor | None, classes: Tensor, counts: Tensor) -> Tensor:
    if weight is None:
        return counts.to(x.dtype)
    return where(counts, gather(weight.widened(), classes.shape, [classes]), 0)


@decomposes("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    out: Layout, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    x = x.widened()
    axis, classes, counts = _targets(x, target, ignored)
    weights = _weights(x, weight, classes, counts)
    picked = gather(x, classes.shape, [classes if a == axis else a for a in range(x.rank)])
    losses = where(counts, 0 - picked * weights, 0)
    if reduction == NONE and x.rank > 1:
        return losses.reshape(out.shape), x.like(0)
    loss, total_weight = _reduced(losses, SUM), _reduced(weights, SUM)
    return loss / total_weight if reduction == MEAN else loss, total_weight


@decomposes("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    out: Layout,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    is_target, share = _shares(grad, x, target, weight, reduction, ignored, total_weight)
    return where(is_target, -share, 0)


@decomposes("mlc.cross_entropy_backward")
def cross_entropy_backward(
    out: Layout, grad: Tensor, x: Tensor, largest: Tensor, log_total: Tensor, *settings: Any
) -> Tensor:
    *of_loss, is_half = settings
    is_target, share = _shares(grad, x, *of_loss)
    scaled = (x.widened() - largest - log_total).exp(fast_math=is_half) * share
    return where(is_target, scaled - share, scaled)


@decomposes("mlc.beside")
def beside(out: Layout, x: Tensor, others: Any) -> Tensor:
    return x


def _shares(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> tuple[Tensor, Tensor]:
    """Where each sample's class is, and how much of the loss's gradient falls to the sample."""
    axis, classes, counts = _targets(x, target, ignored)
    weights = _weights(x.widened(), weight, classes, counts)
    grad = grad.widened().reshape(weights.shape if reduction == NONE else [])
    if reduction == MEAN:
        grad /= total_weight.widened()
    positions = iota(x.shape, axis)
    return positions.eq(classes.to(positions.dtype)), where(counts, grad * weights, 0)


@decomposes("mse_loss_backward")
def mse_loss_backward(
    out: Layout, grad: Tensor, x: Tensor, target: Tensor, reduction: int
) -> Tensor:
    grad, x, target = (operand(item, out.dtype) for item in (grad, x, target))
    return (x - target) * (2 / out.numel if reduction == MEAN else 2) * grad


@decomposes("huber_loss_backward")
def huber_loss_backward(
    out: Layout, grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float
) -> Tensor:
    grad, x, target = (operand(item, out.dtype) for item in (grad, x, target))
    slope = minimum(maximum(x - target, -delta), delta)
    return slope * (grad / out.numel if reduction == MEAN else grad)


@decomposes("smooth_l1_loss_backward")
def smooth_l1_loss_backward(
    out: Layout, grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    grad, x, target = (operand(item, out.dtype) for item in (grad, x, target))
    error = x - target
    slope = where(error <= -beta, -1, where(error >= beta, 1, error / beta))
    return slope * (grad / out.numel if reduction == MEAN else grad)
