"""Writes `flex_attention` out before AOTAutograd traces it, which then differentiates `score_mod`
like any other code. It reaches the same kernels as attention that a user wrote out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from torch_mlc.frontend.fx.attention_ops import SCORES, SOFTMAX_WITH_STATISTICS
from torch_mlc.frontend.fx.graph_edits import retarget
from torch_mlc.frontend.fx_passes.keep_sdpa import laid_out_as
from torch_mlc.torch_private.ops import HigherOrderOperator, indexing_by_scalars


def write_out_flex_attention(module: fx.GraphModule) -> None:
    retarget(module, _is_flex_attention, _flex_attention)


def _is_flex_attention(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "flex_attention"


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and in base 2 each row's LSE and greatest logit. As in eager, only the mask's
    function says what is hidden: the kernels find the blocks to skip from that."""
    device, given = query.device, query
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
        query, key, value = (
            x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)
        )
    with torch.autocast(device.type, enabled=False):
        key, value = (_for_each_head(x, query) for x in (key, value))
        wide = torch.promote_types(query.dtype, torch.float32)
        factors = query.flatten(0, 1), key.flatten(0, 1).mT
        scores = SCORES(*factors, wide, False).unflatten(0, query.shape[:2]) * scale
        places = [torch.arange(size, device=device) for size in scores.shape]
        with indexing_by_scalars():
            logits = _at_each_place(score_mod, 1, score_buffers)(scores, *places, *score_buffers)
            is_shown = _at_each_place(block_mask[-1], 0, mask_buffers)(*places, *mask_buffers)
        logits = torch.where(is_shown, logits.to(wide), -math.inf)
        weights, maximum, log_sum = SOFTMAX_WITH_STATISTICS(logits, wide, True)
        result = weights.to(value.dtype) @ value
    is_hidden = log_sum[..., 0] == math.inf
    lse, maximum = (
        (x[..., 0] / math.log(2)).masked_fill(is_hidden, -math.inf)
        for x in (maximum + log_sum, maximum)
    )
    return laid_out_as(result, given), lse, maximum


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    batch, heads = query.shape[:2]
    shared = x[:, :, None].expand(batch, x.shape[1], heads // x.shape[1], *x.shape[2:])
    return shared.flatten(1, 2)


def _at_each_place(function: Callable[..., Tensor], scores: int, buffers: Sequence[Any]) -> Any:
    """It takes `scores` tensors with all four axes, a vector for each axis, and the buffers."""
    for axis in (3, 2, 1, 0):
        mapped = [0 if own == axis else None for own in range(4)]
        function = torch.vmap(function, (*[0] * scores, *mapped, *[None] * len(buffers)))
    return function
