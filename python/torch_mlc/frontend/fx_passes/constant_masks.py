"""Takes from attention a constant mask that is causal, or that hides nothing.

Given any mask, a fused kernel skips no scores, and the mask is saved for the backward pass. So this
must come before the two passes are split. It evaluates the mask with torch, and so sees through
the scans and gathers by which libraries build theirs, which `analysis/mask_bounds.py` cannot.
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from torch_mlc.analysis.match_attention import FAR_BELOW
from torch_mlc.frontend.fx.attention_ops import ATTENTION_BACKWARD, TRAINED_ATTENTION
from torch_mlc.frontend.fx.library_ops import is_repeatable
from torch_mlc.frontend.fx.metadata import Metadata, graph_device, traced_value
from torch_mlc.frontend.fx.sdpa_op import KEPT_ATTENTION
from torch_mlc.frontend.fx.traced_ops import calls, named_arguments, set_argument, without_aliases
from torch_mlc.frontend.fx_passes.constant_folding import constant_value
from torch_mlc.torch_private.tracing import disable_current_modes, unset_fake_temporarily

aten = torch.ops.aten

# How far back two masks are compared. Each layer of a model may take its own view of one.
_COMPARED_DEPTH = 4

# Each fused op, with its gradient and the name that both give the mask.
_OPS = {
    getattr(aten, f"_scaled_dot_product_{name}").default: (
        getattr(aten, f"_scaled_dot_product_{name}_backward").default,
        mask,
    )
    for name, mask in (
        ("cudnn_attention", "attn_bias"),
        ("efficient_attention", "attn_bias"),
        ("flash_attention_for_cpu", "attn_mask"),
    )
} | {TRAINED_ATTENTION: (ATTENTION_BACKWARD, "attn_mask")}


def drop_constant_masks(graph: fx.Graph, is_joint: bool = False) -> None:
    """The fused op that eager chose for training stays, so its results lie as eager's do."""
    flags: dict[Hashable, bool | None] = {}  # The layers of a model share their mask.
    for forward in calls(graph, KEPT_ATTENTION, *(_OPS if is_joint else ())):
        gradient, name = _OPS.get(forward.target, (None, "attn_mask"))
        given = named_arguments(forward)
        if given[name] is None or given["is_causal"]:
            continue
        queries, keys = (traced_value(given[operand]).shape[-2] for operand in ("query", "key"))
        # Under `is_causal`, the CPU's kernel scales the hidden scores' -inf too.
        scale = 1 if given["scale"] is None else given["scale"]
        is_positive = isinstance(scale, int | float) and scale > 0
        side = queries if {type(queries), type(keys)} == {int} and queries == keys else None
        mask, was_bool = _as_made(given[name], forward)
        settings = was_bool, side if is_positive else None
        if (key := (_expression(mask, _COMPARED_DEPTH), *settings)) not in flags:
            flags[key] = _equivalent_flag(mask, *settings)
        if flags[key] is not None:
            backwards = calls(graph, gradient) if gradient else []
            for node in (forward, *(each for each in backwards if _forward_of(each) is forward)):
                set_argument(node, "is_causal", flags[key])
                set_argument(node, name, None)


def _equivalent_flag(mask: fx.Node, was_bool: bool, side: int | None) -> bool | None:
    """The value of `is_causal` that can replace the mask, if there is one. It can be true only
    for scores that are a square of this `side`."""
    with unset_fake_temporarily(), disable_current_modes():
        value = constant_value(mask, Metadata(graph_device(mask.graph), {}))
        if value is None or (visible := _visible_keys(value == 0 if was_bool else value)) is None:
            return None
        if visible.all():
            return False
        if side is None:
            return None
        causal = torch.ones(side, side, dtype=torch.bool, device="cpu").tril()
        return True if visible.eq(causal).all() else None


def _visible_keys(mask: torch.Tensor) -> torch.Tensor | None:
    """Provided that the mask shows or hides each outright."""
    mask = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if mask.dtype == torch.bool:
        return mask
    is_hidden = mask.double() < FAR_BELOW
    return ~is_hidden if (is_hidden | (mask == 0)).all() else None


def _expression(item: Any, depth: int) -> Hashable:
    """Equal for nodes that apply the same ops to the same nodes."""
    if isinstance(item, list | tuple):
        return tuple(_expression(part, depth) for part in item)
    if not isinstance(item, fx.Node):
        return repr(item)
    if not depth or not is_repeatable(item):
        return item
    return item.target, _expression([item.args, *item.kwargs.items()], depth - 1)


def _as_made(mask: Any, forward: fx.Node) -> tuple[fx.Node, bool]:
    """Also whether the call itself made it from bools. For cuDNN it hides a key with -65504, which
    in a mask of the user's would only be a bias."""
    while mask.target is aten.expand.default:
        mask = mask.args[0]
    own, its = ([each.name for each in n.meta.get("from_node", ())] for n in (mask, forward))
    is_ours = forward.target in (KEPT_ATTENTION, TRAINED_ATTENTION)
    is_own = not is_ours and bool(own) and own == its
    return mask, is_own and mask.target is aten.where.self


def _forward_of(backward: fx.Node) -> Any:
    return without_aliases(named_arguments(backward)["logsumexp"]).args[0]
