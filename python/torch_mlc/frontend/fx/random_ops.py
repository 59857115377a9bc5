"""Random tensors as pure functions of a seed, and the PyTorch code that defines their values.

Each op takes a tensor of `seeds`, the `index` of its own, a `size`, and the `order` in which the
result's axes lie in memory. The seed is the key of a stream of 32-bit words, which the elements
take in that order. Kernels give the same values, and `verify` checks them against this code.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_mlc.frontend.fx import own_ops
from torch_mlc.torch_private.ops import OpOverload

_LOW = 0xFFFFFFFF


def philox(counter: Sequence[Tensor], key: Sequence[Tensor]) -> list[Tensor]:
    """Philox 4x32-10, on four and two words that are held in int64."""
    a, b, c, d = counter
    for step in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = (second >> 32 ^ b ^ key[0] + step * 0x9E3779B9) & _LOW
        c = (first >> 32 ^ d ^ key[1] + step * 0xBB67AE85) & _LOW
        b, d = second & _LOW, first & _LOW
    return [a, b, c, d]


def stream(seed: Tensor, count: int, start: int = 0) -> Tensor:
    """`count` words, from the position `start` on."""
    counters = torch.arange(start // 4, (start + count + 3) // 4, device=seed.device)
    zeros = torch.zeros_like(counters)
    words = philox([counters & _LOW, counters >> 32, zeros, zeros], [seed & _LOW, seed >> 32])
    return torch.stack(words, -1).flatten()[start % 4 :][:count]


def _defines(parameters: str = "", dtype: torch.dtype | None = None) -> Callable[..., Any]:
    """Makes an op of `values(seed, count, *parameters)`. With no `dtype`, that is the last."""

    def define(values: Callable[..., Tensor]) -> OpOverload:
        def compute(seeds: Tensor, index: int, size: Any, order: Any, *rest: Any) -> Tensor:
            result = allocate(seeds, index, size, order, *rest)
            in_memory = result.permute(order)
            in_memory.copy_(values(seeds[index], result.numel(), *rest).view(in_memory.shape))
            return result

        def allocate(seeds: Tensor, index: int, size: Any, order: Any, *rest: Any) -> Tensor:
            return torch.empty_permuted(size, order, dtype=dtype or rest[-1], device=seeds.device)

        name = values.__name__
        common = "Tensor seeds, int index, SymInt[] size, int[] order"
        listed = ", ".join(filter(None, [common, parameters]))
        return own_ops.define(f"{name}({listed}) -> Tensor", compute, allocate)

    return define


@_defines("float probability", torch.bool)
def bernoulli(seed: Tensor, count: int, probability: float) -> Tensor:
    return stream(seed, count) < round(probability * 2**32)


@_defines(dtype=torch.int64)
def integers(seed: Tensor, count: int) -> Tensor:
    """Below 2^63."""
    return _integers(seed, count)


@_defines("int which", torch.int32)
def odd_words(seed: Tensor, count: int, which: int) -> Tensor:
    """One seed gives two independent series, for `which` of 0 and 1."""
    return (stream(seed, 2 * count)[which::2] | 1).to(torch.int32)


@_defines("ScalarType dtype")
def uniform(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """From 0 up to 1, in f32 or f64."""
    return _fractions(seed, count, dtype)


@_defines("ScalarType dtype")
def normal(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """In f32 or f64. Box and Muller's method makes two values of two fractions."""
    length, turn = _fractions(seed, count + count % 2, dtype).view(-1, 2).unbind(1)
    radius = (-2 * (1 - length).log()).sqrt()
    angle = turn.double() * (2 * math.pi)
    pairs = radius[:, None] * torch.stack([angle.cos(), angle.sin()], -1).to(dtype)
    return pairs.flatten()[:count]


def _integers(seed: Tensor, count: int) -> Tensor:
    upper, lower = stream(seed, 2 * count).view(-1, 2).unbind(1)
    return upper >> 1 << 32 | lower


def _fractions(seed: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """With as many bits as the dtype holds exactly, so that none rounds up to 1."""
    if dtype == torch.float64:
        return (_integers(seed, count) >> 10).to(dtype) * 2.0**-53
    return (stream(seed, count) >> 8).to(dtype) * 2.0**-24


DRAWS = frozenset((bernoulli, integers, odd_words, uniform, normal))
