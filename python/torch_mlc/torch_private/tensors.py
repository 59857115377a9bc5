"""Storage, strides, versions and pytrees."""

from collections.abc import Callable, Iterable
from operator import attrgetter, methodcaller

import torch
from torch._prims_common import (
    clone_preserve_strides,
    is_contiguous_or_false,
    is_non_overlapping_and_dense_or_false,
    make_channels_last_2d_strides_for,
    suggest_memory_format,
)
from torch.utils import _pytree as pytree

__all__ = [
    "clone_preserve_strides",
    "is_contiguous_or_false",
    "is_non_overlapping_and_dense_or_false",
    "make_channels_last_2d_strides_for",
    "pytree",
    "suggest_memory_format",
]

empty_strided_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
empty_strided_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
storage_address = torch._C._storage_address  # type: ignore[attr-defined]
has_storage = torch._C._has_storage
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
set_versions = torch._C._autograd._unsafe_set_version_counter

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""How many writes autograd has seen."""
has_symbolic_sizes: Callable[[torch.Tensor], bool] = attrgetter("_has_symbolic_sizes_strides")
is_view: Callable[[torch.Tensor], bool] = methodcaller("_is_view")
is_zero_tensor: Callable[[torch.Tensor], bool] = methodcaller("_is_zerotensor")
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")


def check_like(tensors: Iterable[torch.Tensor]) -> Callable[..., bool]:
    """Of the dtype, device, shape, strides, dispatch keys and need for gradients of each."""
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def owns_memory_alone(tensor: torch.Tensor) -> bool:
    """The storage's Python object is a user too. One that NumPy shares cannot be resized."""
    storage = tensor.untyped_storage()
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) == 2
