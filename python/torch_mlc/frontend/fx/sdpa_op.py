"""An op that stands for `scaled_dot_product_attention`, and that tracing cannot see into."""

import torch.nn.functional as F

from torch_mlc.frontend.fx.own_ops import define

KEPT_ATTENTION = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0.0,"
    " bool is_causal=False, *, float? scale=None, bool enable_gqa=False) -> Tensor",
    F.scaled_dot_product_attention,
)
