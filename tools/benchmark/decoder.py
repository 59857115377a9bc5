"""One decoding step of a Llama-style model, against a key/value cache that it updates in place."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class DecoderSizes:
    layers: int
    width: int
    query_heads: int
    cache_heads: int
    hidden: int
    vocabulary: int
    context: int

    @property
    def head_width(self) -> int:
        return self.width // self.query_heads


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat((first * cos - second * sin, first * sin + second * cos), -1)


class Int8Linear(nn.Module):
    """A linear layer without a bias, whose weights are bytes with a scale for each output."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        scale = weight.abs().amax(1) / 127
        steps = (weight.float() / scale[:, None]).round().clamp(-127, 127)
        self.weight = nn.Parameter(steps.to(torch.int8), requires_grad=False)
        self.scale = nn.Parameter(scale, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.weight.to(x.dtype).T * self.scale


def quantize(model: nn.Module) -> None:
    for name, child in model.named_children():
        if isinstance(child, nn.Linear):
            setattr(model, name, Int8Linear(child.weight.detach()))
        else:
            quantize(child)


class _Attention(nn.Module):
    key_cache: Tensor
    value_cache: Tensor

    def __init__(self, sizes: DecoderSizes) -> None:
        super().__init__()
        self.head_width = sizes.head_width
        self.query = nn.Linear(sizes.width, sizes.width, bias=False)
        self.key = nn.Linear(sizes.width, sizes.cache_heads * sizes.head_width, bias=False)
        self.value = nn.Linear(sizes.width, sizes.cache_heads * sizes.head_width, bias=False)
        self.output = nn.Linear(sizes.width, sizes.width, bias=False)
        cache = (1, sizes.cache_heads, sizes.context, sizes.head_width)
        self.register_buffer("key_cache", torch.randn(cache))
        self.register_buffer("value_cache", torch.randn(cache))

    def forward(self, x: Tensor, position: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        heads = (1, -1, 1, self.head_width)
        query = _rotate(self.query(x).view(heads), angles)
        self.key_cache.index_copy_(2, position, _rotate(self.key(x).view(heads), angles))
        self.value_cache.index_copy_(2, position, self.value(x).view(heads))
        mixed = functional.scaled_dot_product_attention(
            query, self.key_cache, self.value_cache, attn_mask=visible, enable_gqa=True
        )
        return self.output(mixed.reshape(x.shape))


class _Layer(nn.Module):
    def __init__(self, sizes: DecoderSizes) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.attention = _Attention(sizes)
        self.mlp_norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.gate = nn.Linear(sizes.width, sizes.hidden, bias=False)
        self.up = nn.Linear(sizes.width, sizes.hidden, bias=False)
        self.down = nn.Linear(sizes.hidden, sizes.width, bias=False)

    def forward(self, x: Tensor, position: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), position, angles, visible)
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    def __init__(self, sizes: DecoderSizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.width, eps=1e-5)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False)

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        pairs = self.sizes.head_width // 2
        angles = position / 10000.0 ** (torch.arange(pairs, device=token.device) / pairs)
        slots = torch.arange(self.sizes.context, device=token.device)
        visible = (slots <= position)[None, None, None]
        x = self.embedding(token)
        for layer in self.layers:
            x = layer(x, position, angles, visible)
        return self.head(self.norm(x))
