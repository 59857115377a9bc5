"""The objects that a model can reach by itself, and putting them back as they were."""

import inspect
import logging
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, ModuleType
from typing import Any

import torch

from torch_mlc.frontend.fx.origins import is_internal
from torch_mlc.torch_private.ops import OpOverload, OpOverloadPacket
from torch_mlc.torch_private.tensors import set_versions, version_of

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_INSTALLED = sysconfig.get_path("purelib")
_CONTAINERS = (dict, list, set, deque)
# All but the first lead to registries, and through those to most of the process.
_CLOSED = (torch.Tensor, ModuleType, logging.Logger, OpOverload, OpOverloadPacket)


def reachable(*roots: Any) -> Iterator[Any]:
    """Through attributes, containers, closures, and the globals that functions name. Nearest
    first. It does not look inside tensors, imported modules or the code of libraries."""
    found = {id(root): root for root in roots}
    pending = deque(found.values())
    while pending:
        yield (item := pending.popleft())
        for part in _parts(item):
            if id(part) not in found:
                found[id(part)] = part
                pending.append(part)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, _CLOSED) or (type(item) is dict and "__builtins__" in item):
        return ()
    if inspect.isfunction(item):
        named = globals_of(item).values()
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, *named]
    if inspect.ismethod(item):
        return item.__self__, item.__func__
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, type):
        return [*vars(item).values(), *item.__bases__] if _is_users_class(item) else ()
    if isinstance(item, CellType):
        return _contents(item)
    parts = [type(item), getattr(item, "__dict__", None), *_slots(item).values()]
    if isinstance(item, dict):
        return [*parts, *dict.values(item)]
    return [*parts, *item] if isinstance(item, (tuple, *_CONTAINERS)) else parts


def _is_users(file: str) -> bool:
    return not is_internal(file) and not file.startswith((_STANDARD_LIBRARY, _INSTALLED))


def _is_users_class(kind: type) -> bool:
    functions = filter(inspect.isfunction, vars(kind).values())
    return any(_is_users(function.__code__.co_filename) for function in functions)


def globals_of(function: Any) -> dict[str, Any]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        yield from (n for inner in code.co_consts if inspect.iscode(inner) for n in names(inner))

    own = names(function.__code__) if _is_users(function.__code__.co_filename) else ()
    return {name: function.__globals__[name] for name in own if name in function.__globals__}


def _contents(cell: CellType) -> list[Any]:
    with suppress(ValueError):  # It is empty.
        return [cell.cell_contents]
    return []


def _slots(item: Any) -> dict[str, Any]:
    bases = (base for base in type(item).__mro__ if "__slots__" in vars(base))
    names = (n for base in bases for n, m in vars(base).items() if inspect.ismemberdescriptor(m))
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


@contextmanager
def restoring(*roots: Any) -> Iterator[None]:
    """Undoes what the block does to all that is reachable. Tensors are copied to the host."""
    undos = [undo for item in reachable(*roots) if (undo := _undo_for(item))]
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _undo_for(item: Any) -> Callable[[], object] | None:
    if isinstance(item, torch.Tensor):
        return _undo_for_tensor(item)
    if isinstance(item, _CONTAINERS):
        return partial(_refill, item, _entries(item))
    if isinstance(item, CellType) and (contents := _contents(item)):
        return partial(setattr, item, "cell_contents", *contents)
    if inspect.isfunction(item):
        return partial(item.__globals__.update, globals_of(item))
    if isinstance(item, torch.Generator):
        return partial(item.set_state, item.get_state())
    is_own_class = isinstance(item, type) and _is_users_class(item)
    attributes = dict(vars(item)) if is_own_class else _slots(item)
    return partial(_reassign, item, attributes) if attributes else None


def _entries(container: Any) -> list[Any]:
    return [*container.items()] if isinstance(container, dict) else [*container]


def _refill(container: Any, entries: list[Any]) -> None:
    def identities(items: list[Any]) -> list[Any]:
        return [[*map(id, item)] if isinstance(container, dict) else id(item) for item in items]

    if identities(_entries(container)) != identities(entries):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(entries)


def _reassign(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        if isinstance(owner, type) and vars(owner).get(name) is not value:
            setattr(owner, name, value)
        elif not isinstance(owner, type) and getattr(owner, name, None) is not value:
            object.__setattr__(owner, name, value)


def _undo_for_tensor(tensor: torch.Tensor) -> Callable[[], None] | None:
    if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_meta:
        return None
    view, storage = tensor.data, tensor.untyped_storage()
    memory = storage.clone() if tensor.is_cpu else storage.cpu()
    version = None if tensor.is_inference() else version_of(tensor)

    def undo() -> None:
        # Writing the same bytes would dirty the pages of a mapped file.
        before, now = (torch.empty(0, dtype=torch.uint8).set_(s) for s in (memory, storage.cpu()))
        if not torch.equal(before, now[: len(before)]):
            storage[: len(before)].copy_(memory)
        tensor.data = view
        if version is not None:
            set_versions((tensor,), (version,))

    return undo
