"""Stands CPU tensors in for meta ones, which tracing cannot mix with the constants that it makes.

Their pages are never touched, so they take addresses and no memory.
"""

import inspect
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any

import torch

from torch_mlc.errors import CompileError
from torch_mlc.jit.direct.reachable import globals_of, reachable, restoring
from torch_mlc.torch_private.tensors import pytree, storage_id

_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13 on.


def has_meta(*roots: Any) -> bool:
    return any(isinstance(item, torch.Tensor) and item.is_meta for item in reachable(*roots))


@contextmanager
def standing_in(model: Any, call: Any) -> Iterator[Any]:
    """Meanwhile, the model has none. Gives the call's arguments, likewise without."""
    stand_in = _StandIns()
    with restoring(model, call):
        for item in [*reachable(model, call)]:
            _replace_in(item, stand_in)
        if has_meta(model, call := pytree.tree_map(stand_in, call)):
            raise CompileError(
                "a meta tensor is in a tuple, or the like: make it a module's buffer"
            )
        yield call


def _replace_in(item: Any, stand_in: "_StandIns") -> None:
    if isinstance(item, dict):
        dict.update(item, {k: new for k, old in item.items() if (new := stand_in(old)) is not old})
    elif isinstance(item, list):
        item[:] = map(stand_in, item)
    elif isinstance(item, CellType) and has_meta(item):
        item.cell_contents = stand_in(item.cell_contents)
    elif inspect.isfunction(item):
        item.__globals__.update({name: stand_in(old) for name, old in globals_of(item).items()})


class _StandIns:
    """Tensors that are one, or share memory, still do."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}

    def __call__(self, item: Any) -> Any:
        if isinstance(item, torch.device) and item.type == "meta":
            return torch.device("cpu")
        if not isinstance(item, torch.Tensor) or not item.is_meta:
            return item
        if id(item) not in self._tensors:
            self._tensors[id(item)] = item, self._like(item)
        return self._tensors[id(item)][1]

    def _like(self, meta: torch.Tensor) -> torch.Tensor:
        if type(meta) not in (torch.Tensor, torch.nn.Parameter):
            raise CompileError(f"a {type(meta).__name__} on the meta device cannot be explained")
        if (key := storage_id(storage := meta.untyped_storage())) not in self._storages:
            pages = mmap.mmap(-1, storage.nbytes() or 1, mmap.MAP_PRIVATE | _NO_RESERVE)
            self._storages[key] = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
        tensor.set_(self._storages[key], meta.storage_offset(), meta.shape, meta.stride())
        if isinstance(meta, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, meta.requires_grad)
        return tensor.requires_grad_(meta.requires_grad)
