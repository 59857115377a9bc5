"""Torch tensors that lie in memory as a plan says."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_mlc.plan import TensorSpec


@dataclass(frozen=True)
class TensorLayout:
    """A `TensorSpec` whose symbolic sizes are known."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int

    @staticmethod
    def of(spec: TensorSpec, sizes: Sequence[int]) -> "TensorLayout":
        shape, strides = (tuple(e.evaluate(sizes) for e in s) for s in (spec.shape, spec.strides))
        return TensorLayout(getattr(torch, spec.dtype), shape, strides, spec.alignment)

    @property
    def bytes(self) -> int:
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def describes(self, tensor: torch.Tensor) -> bool:
        """Whether kernels can read the tensor as it is."""
        axes = zip(self.shape, tensor.stride(), self.strides, strict=False)
        return (
            (tensor.shape, tensor.dtype) == (self.shape, self.dtype)
            and all(size == 1 or have == want for size, have, want in axes)
            and not tensor.data_ptr() % self.alignment
            and not tensor.is_neg()
        )

    def conform(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        """The tensor itself if kernels can read it as it is, and otherwise a copy."""
        if tensor.shape != self.shape or tensor.dtype != self.dtype:
            raise RuntimeError(
                f"{what} is a {tensor.dtype} tensor of shape {tuple(tensor.shape)}, but was "
                f"compiled as {self.dtype} of shape {self.shape}"
            )
        is_aligned = not tensor.data_ptr() % self.alignment
        if is_aligned and tensor.stride() == self.strides and not tensor.is_neg():
            return tensor
        if self.describes(tensor):
            return tensor.as_strided(self.shape, self.strides)
        copy = self.empty(tensor.device)
        # Torch refuses to write through a stride of zero.
        once = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        copy[once].copy_(tensor[once])
        return copy
