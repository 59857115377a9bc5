"""Ops of our own that the joint graph's rewrites use."""

import torch

from torch_mlc.frontend.fx.own_ops import define

aten = torch.ops.aten


def _softmax_statistics(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The two terms that a log-softmax subtracts. Their sum would round small logits away."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    maximum = x.amax(dim, keepdim=True)
    return maximum.contiguous(), (x - maximum).exp().sum(dim, keepdim=True).log().contiguous()


def _cross_entropy_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    maximum: torch.Tensor,
    lse: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: torch.Tensor,
    is_half: bool,
) -> torch.Tensor:
    """For logits `x`. `is_half` says that the result will be rounded to half precision."""
    logs = (x - maximum - lse).to(x.dtype).to(grad.dtype)
    through = aten.nll_loss_backward if x.ndim <= 2 else aten.nll_loss2d_backward
    for_logs = through(grad, logs, target, weight, reduction, ignored, total_weight)
    axis = min(1, x.ndim - 1)
    return aten._log_softmax_backward_data(for_logs, logs, axis, logs.dtype).to(x.dtype)


def _add_product(
    total: torch.Tensor | None, left: torch.Tensor, right: torch.Tensor
) -> torch.Tensor:
    """A matmul whose sums stay in f32, whatever its factors are in."""
    product = left.float() @ right.float()
    return product if total is None else total + product


def _pack(parts: list[torch.Tensor], starts: list[int], size: int) -> torch.Tensor:
    """Each part keeps its strides, from its start on."""
    pack = parts[0].new_zeros(size)
    for part, start in zip(parts, starts, strict=True):
        pack.as_strided(part.shape, part.stride(), start).copy_(part)
    return pack


PACK = define(
    "pack(Tensor[] parts, int[] starts, int size) -> Tensor",
    _pack,
    lambda parts, starts, size: parts[0].new_empty(size),
)
ADD_PRODUCT = define(
    "add_product(Tensor? total, Tensor left, Tensor right) -> Tensor", _add_product
)
SOFTMAX_STATISTICS = define(
    "softmax_statistics(Tensor x, int dim) -> (Tensor, Tensor)", _softmax_statistics
)
CROSS_ENTROPY_BACKWARD = define(
    "cross_entropy_backward(Tensor grad, Tensor x, Tensor largest, Tensor lse, Tensor target,"
    " Tensor? weight, int reduction, int ignored, Tensor total_weight, bool is_half) -> Tensor",
    _cross_entropy_backward,
    lambda grad, x, *_: x.new_empty(x.shape),
)
# The first operand. It makes the others part of the same pass.
BESIDE = define("beside(Tensor x, Tensor[] others) -> Tensor", lambda x, others: x.clone())

PARTIAL_SUM = "mlc_partial_sum"
"""In a node's `meta`: it is saved for the backward pass to finish, which should do so in place."""
DONATABLE = "mlc_donatable"
"""In the `meta` of a backward pass's placeholder: as a rule, nothing else has its memory."""
