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

    def conform(self, tensor: torch.Tensor, what: str) -> torch.Tensor:
        """The tensor itself if kernels can read it as it is, and otherwise a copy."""
        if tensor.shape != self.shape or tensor.dtype != self.dtype:
            raise RuntimeError(
                f"{what} is a {tensor.dtype} tensor of shape {tuple(tensor.shape)}, but was "
                f"compiled as {self.dtype} of shape {self.shape}"
            )
        if not tensor.data_ptr() % self.alignment and not tensor.is_neg():
            if tensor.stride() == self.strides:
                return tensor
            axes = zip(self.shape, tensor.stride(), self.strides, strict=True)
            if all(size == 1 or have == want for size, have, want in axes):
                return tensor.as_strided(self.shape, self.strides)
        copy = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=tensor.device)
        # Torch refuses to write through a stride of zero.
        once = tuple(slice(None) if stride else slice(1) for stride in self.strides)
        copy[once].copy_(tensor[once])
        return copy
