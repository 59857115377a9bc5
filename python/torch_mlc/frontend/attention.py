"""Keeps `scaled_dot_product_attention` in one piece while AOTAutograd traces.

Tracing would otherwise commit to one implementation: at worst the written-out one, with a tensor
of all the scores. So the graph gets an op of our own, which tracing cannot see into.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torch_mlc.frontend.origins import op_name
from torch_mlc.frontend.training.fixed_masks import equivalent_flag, example_of
from torch_mlc.frontend.training.written_attention import WrittenAttention, written_attention

_LIBRARY = torch.library.Library("mlc", "FRAGMENT")
_LIBRARY.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
    " bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor"
)
_LIBRARY.impl("attention", F.scaled_dot_product_attention, "CompositeExplicitAutograd")
torch.library.register_fake("mlc::attention", F.scaled_dot_product_attention, lib=_LIBRARY)

KEPT_ATTENTION = torch.ops.mlc.attention.default

_SPELLINGS = (F.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention.default)
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def with_defaults(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """All six positional arguments of the kept op. Tracing leaves out those at their defaults."""
    return (*arguments, *(None, 0.0, False)[len(arguments) - 3 :])


def keep_attention_whole(module: fx.GraphModule) -> None:
    """Rewrites a graph that AOTAutograd is about to trace."""
    calls = [node for node in module.graph.nodes if node.op in ("call_function", "call_method")]
    # Under `sdpa_kernel(...)` the user chooses the implementation, and only tracing sees that.
    if any("sdpa_kernel" in getattr(node.target, "__name__", "") for node in calls):
        return
    attentions = [node for node in calls if node.target in _SPELLINGS]
    flag_for = cache(equivalent_flag)  # The layers of a model share their mask.
    for node in attentions:
        keywords: dict[str, Any] = {
            **dict(zip(_PARAMETERS, node.args, strict=False)),
            **node.kwargs,
        }
        keywords["shows_layout"] = not _is_laid_out_anew(node)
        if (
            _has_mask_and_gradients(keywords)
            and (flag := flag_for(keywords["attn_mask"])) is not None
        ):
            keywords |= {"attn_mask": None, "is_causal": flag, "order": _axis_order(node)}
        with module.graph.inserting_before(node):
            kept = module.graph.call_function(_attention, (), keywords)
        kept.meta = node.meta
        node.replace_all_uses_with(kept)
        module.graph.erase_node(node)
    written = [found for found in map(written_attention, calls) if found]
    for found in written:
        _replace_written(found)
    if attentions or written:
        module.recompile()


def _replace_written(found: WrittenAttention) -> None:
    last = found.steps[0]
    settings = found.hidden, found.dropout, found.is_causal, found.scale
    with last.graph.inserting_before(last):
        arguments = *found.operands, *settings, not _is_laid_out_anew(last)
        fused = last.graph.call_function(_fused_attention, arguments)
    fused.meta = last.meta
    last.replace_all_uses_with(fused)
    for step in found.steps:
        last.graph.erase_node(step)


def _fused_attention(
    query: torch.Tensor,
    transposed_key: torch.Tensor,
    value: torch.Tensor,
    hidden: torch.Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
    shows_layout: bool,
) -> torch.Tensor:
    # The fused kernels take four axes, of which the last must be contiguous.
    given = query, transposed_key.mT, value
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in given)
    heads = (None,) * (4 - query.ndim)
    mask = None if hidden is None else ~hidden[(None,) * (4 - hidden.ndim)]
    result = F.scaled_dot_product_attention(
        q[heads], k[heads], v[heads], mask, dropout_p, is_causal, scale=scale
    )
    if mask is not None:  # The library gives zeros for a query that sees no key.
        result = result * torch.where(mask.any(-1, keepdim=True), 1, torch.nan).to(result.dtype)
    result = result[0] if heads else result
    return result.contiguous() if shows_layout else result


def _has_mask_and_gradients(keywords: dict[str, Any]) -> bool:
    if keywords.get("attn_mask") is None or keywords.get("is_causal", False) is not False:
        return False
    return any(example_of(keywords[name]).requires_grad for name in _PARAMETERS[:3])


def _axis_order(node: fx.Node) -> list[int]:
    """How the axes of eager's result lie in memory, outermost first."""
    strides = [s if isinstance(s, int) else s.node.hint or 0 for s in example_of(node).stride()]
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def _is_laid_out_anew(node: fx.Node) -> bool:
    """Whether every user makes the result contiguous, perhaps after reordering its axes."""

    def hides_layout(user: fx.Node) -> bool:
        name = op_name(user).removeprefix("aten.")
        if name in ("transpose", "permute"):
            return _is_laid_out_anew(user)
        return name in ("contiguous", "reshape")

    return all(map(hides_layout, node.users))


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    shows_layout: bool = True,
    order: Sequence[int] = (),
) -> torch.Tensor:
    tensors = [query, key, value, *([] if attn_mask is None else [attn_mask])]
    needs_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    is_transformed = torch._C._are_functorch_transforms_active()
    is_subclass = any(hasattr(tensor, "__tensor_flatten__") for tensor in tensors)
    if needs_gradients or dropout_p or is_transformed or is_subclass:
        result = F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        if order and shows_layout:  # Without its mask, it may have gone to another kernel.
            return result.permute(*order).contiguous().movedim(list(range(len(order))), list(order))
        return result
    device = query.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        tensors = [
            t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t
            for t in tensors
        ]
    # A GPU's fused kernels refuse such a mask. Eager does without, and gives a contiguous result.
    is_strided = attn_mask is not None and attn_mask.ndim and tensors[3].stride(-1) != 1
    if is_strided:
        tensors[3] = tensors[3].contiguous()
    result = KEPT_ATTENTION(*tensors, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    return result.contiguous() if is_strided and shows_layout and device == "cuda" else result
