"""`flex_attention` for a program's line: PyTorch's op when it is traced, and else its meaning.

Eager would compile at each call, and has no gradients on a CPU.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex_module
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

_Function = Callable[..., Tensor]
_ONE_BLOCK = 1 << 20


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Function | None = None,
    mask_mod: _Function | None = None,
    scale: float | None = None,
    then: _Function | None = None,
    finds_blocks: bool = False,
) -> Tensor:
    """A line has one value, which `then` makes of the result and a column of LSEs.
    If it `finds_blocks`, the mask is from `create_block_mask`, which takes a second to trace."""
    if torch.compiler.is_compiling():
        result, lse = by_pytorch(query, key, value, score_mod, mask_mod, scale, finds_blocks)
    else:
        result, lse = written_out(query, key, value, score_mod, mask_mod, scale)
    return (result if then is None else then(result, lse[..., None])).contiguous()


def with_gradients_on_a_cpu() -> AbstractContextManager[Any]:
    """PyTorch refuses them before any backend sees the op."""
    return mock.patch.object(flex_module, "_validate_device", lambda *_: None)


def by_pytorch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Function | None,
    mask_mod: _Function | None,
    scale: float | None,
    finds_blocks: bool,
) -> tuple[Tensor, Tensor]:
    (batch, heads, rows, _), keys, mask = query.shape, key.shape[2], None
    if mask_mod is not None and finds_blocks:
        mask = create_block_mask(mask_mod, batch, heads, rows, keys, query.device)
    elif mask_mod is not None:
        counts = query.new_ones((batch, 1, 1), dtype=torch.int32)
        blocks = counts, counts.new_zeros((batch, 1, 1, 1)), None, None
        mask = BlockMask((rows, keys), *blocks, *blocks, (_ONE_BLOCK, _ONE_BLOCK), mask_mod)
    is_grouped, wanted = heads != key.shape[1], AuxRequest(lse=True)
    result, statistics = flex_attention(
        query, key, value, score_mod, mask, scale, enable_gqa=is_grouped, return_aux=wanted
    )
    assert statistics.lse is not None
    return result, statistics.lse


def written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Function | None,
    mask_mod: _Function | None,
    scale: float | None,
) -> tuple[Tensor, Tensor]:
    device = query.device
    if not query.is_meta and torch.is_autocast_enabled(device.type):
        query, key, value = (
            x.to(torch.get_autocast_dtype(device.type)) for x in (query, key, value)
        )
        with torch.autocast(device.type, enabled=False):
            return written_out(query, key, value, score_mod, mask_mod, scale)
    # Shrinking edits operands one at a time. What PyTorch refuses must fail here too.
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[:3] != value.shape[:3]:
        raise RuntimeError("flex_attention takes no operands of these shapes")
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    logits = query.to(wide) @ key.to(wide).mT * (query.shape[3] ** -0.5 if scale is None else scale)
    places = [
        torch.arange(size, device=device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(logits.shape)
    ]
    if score_mod is not None:
        logits = score_mod(logits, *places).to(wide).expand(logits.shape)
    if mask_mod is not None:
        logits = logits.where(mask_mod(*places), -torch.inf)
    # A row that sees nothing gives zeros and an LSE of -inf, and has no gradient.
    is_hidden = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_hidden, 0)
    weights = logits.softmax(-1).detach().masked_fill(is_hidden, 0)
    lse = logits.logsumexp(-1).masked_fill(is_hidden[..., 0], -torch.inf)
    result = weights.to(value.dtype) @ value
    # These are zeros that carry the softmax's gradient as eager computes it, from the rounded
    # result. That rounding is most of the error of a sum over the scores, as for a trained slope.
    zeros = weights * (logits - logits.detach()).nan_to_num(0)
    change = zeros @ value.detach().to(wide) - zeros.sum(-1, keepdim=True) * result.detach()
    return result + change.to(result.dtype), lse
