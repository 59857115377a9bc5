"""The tensors that a model holds, which are arguments of its graph and are read at every call."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from torch_mlc.errors import NotOneGraph

_is_training = operator.attrgetter("training")


class Weights:
    """The parameters, buffers and tensor attributes of a module, or of those a function names."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._modules = list(dict.fromkeys(m for root in _roots(model) for m in root.modules()))
        self._tables: list[dict[str, Any]] = [
            table for m in self._modules for table in (m._parameters, m._buffers, vars(m))
        ]
        slots = [
            (table, name)
            for table in self._tables
            for name, item in table.items()
            if isinstance(item, torch.Tensor)
        ]
        self._holders = [table for table, _ in slots]
        self._names = [name for _, name in slots]
        self._children = [module._modules for module in self._modules if module._modules]
        self._known_children = [table.copy() for table in self._children]

    def is_stale(self) -> bool:
        """Whether a submodule has been added, removed or replaced."""
        return self._children != self._known_children

    def read(self) -> list[torch.Tensor]:
        return list(map(operator.getitem, self._holders, self._names))

    def names(self) -> dict[int, str]:
        """As in a `state_dict`, by the tensors' ids."""
        named = (pair for m in self._modules[:1] for pair in m.state_dict(keep_vars=True).items())
        return {id(tensor): name for name, tensor in reversed([*named])}

    def modes(self) -> tuple[bool, ...]:
        return tuple(map(_is_training, self._modules))

    @contextmanager
    def replaced(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """Puts traced tensors in the weights' places, for a while."""
        originals = [dict(table) for table in self._tables]
        for table, name, tensor in zip(self._holders, self._names, tensors, strict=True):
            table[name] = tensor
        given = [dict(table) for table in self._tables]
        try:
            yield
            for table, before in zip(self._tables, given, strict=True):
                for name, item in table.items():
                    if isinstance(item, torch.Tensor) and item is not before.get(name):
                        raise NotOneGraph(
                            f"the model assigns a tensor to its attribute {name!r}, which a graph "
                            "cannot do; update it in place, or use torch.compile(backend='mlc')"
                        )
        finally:
            for table, original in zip(self._tables, originals, strict=True):
                table.clear()
                table.update(original)


def _roots(model: Any) -> list[nn.Module]:
    if isinstance(model, nn.Module):
        return [model]
    if isinstance(model, partial):
        named = [*_roots(model.func), *model.args, *model.keywords.values()]
    elif inspect.ismethod(model):
        named = [model.__self__]
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        named = [*variables.nonlocals.values(), *variables.globals.values()]
    else:
        named = []
    return [item for item in named if isinstance(item, nn.Module)]
