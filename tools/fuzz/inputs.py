"""The tensors that programs start from. A printed program calls these functions."""

import math

import torch

_SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -1.5, 300.0, -300.0, math.inf, -math.inf, math.nan)


def size(first: int) -> int:
    """Marks a size that a later call may change."""
    return first


def values(
    shape: tuple[int, ...], dtype: torch.dtype, seed: int, special: bool = False
) -> torch.Tensor:
    """Small numbers. If `special`, a few are zeros, ties, limits, infinities or NaNs."""
    generator = torch.Generator().manual_seed(seed)
    normal = torch.randn(shape, generator=generator, dtype=torch.float64)
    if dtype == torch.bool:
        return normal > (1.5 if special else 0)
    plain = (normal if dtype.is_floating_point else (normal * 5).long()).to(dtype)
    if not special:
        return plain
    if dtype.is_floating_point:
        unusual = torch.tensor([*_SPECIAL, torch.finfo(dtype).tiny / 4], dtype=dtype)
    else:
        limits = torch.iinfo(dtype)
        unusual = torch.tensor([0, limits.min, limits.max, limits.max // 3], dtype=dtype)
    chosen = unusual[torch.randint(len(unusual), shape, generator=generator)]
    # In a long row, a NaN at every third place would leave nothing of any reduction.
    share = min(0.3, 12 / max(plain.numel(), 1))
    return chosen.where(torch.rand(shape, generator=generator) < share, plain)


def indices(shape: tuple[int, ...], low: int, high: int, seed: int) -> torch.Tensor:
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(seed))


def permutations(shape: tuple[int, ...], axis: int, seed: int) -> torch.Tensor:
    """Indices of which none comes twice along `axis`."""
    return values(shape, torch.float64, seed).argsort(dim=axis)
