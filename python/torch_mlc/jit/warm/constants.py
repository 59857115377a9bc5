"""A graph's constant tensors, as plain data."""

from typing import Any

import torch

from torch_mlc.frontend.fx.metadata import is_plain_tensor
from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.torch_private.tracing import FakeTensor, disable_current_modes

_MAX_BYTES = 16 << 20


def write_constant(item: Any) -> tuple[Any, ...] | None:
    """None for what cannot be written."""
    if item is None or type(item) in (bool, int, float):
        return (item,)
    if not is_plain_tensor(item) or isinstance(item, FakeTensor) or item.is_meta:
        return None
    count = TensorLayout(item.dtype, item.shape, item.stride(), 1).bytes
    if not 0 < count <= _MAX_BYTES or item.data_ptr() % FULL_ALIGNMENT or item.requires_grad:
        return None
    with disable_current_modes():
        flat = item.as_strided([count // item.itemsize], [1]).view(torch.uint8)
        data = flat.cpu().clone().numpy().tobytes()
    dtype = str(item.dtype).removeprefix("torch.")
    return dtype, tuple(item.shape), item.stride(), str(item.device), data


def read_constant(written: tuple[Any, ...]) -> Any:
    if len(written) == 1:
        return written[0]
    dtype, shape, strides, device, data = written
    with torch.inference_mode(False):
        flat = torch.frombuffer(bytearray(data), dtype=getattr(torch, dtype)).to(device, copy=True)
        return flat.as_strided(shape, strides)
