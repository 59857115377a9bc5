"""Matching the arguments of a call to the examples that a model was compiled for."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

_VALUES = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, enum.Enum)


class Arguments:
    """Splits a call into its tensors, and the other values, on which the graph is specialised."""

    def __init__(
        self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._signature = _signature(model)
        paths, self._structure = pytree.tree_flatten_with_path(self._bind(args, kwargs))
        self._names = [str(path[0].key) + pytree.keystr(path[1:]) for path, _ in paths]  # type: ignore[attr-defined]
        self._expected = [_describe(leaf) for _, leaf in paths]
        self._is_tensor = [isinstance(leaf, torch.Tensor) for _, leaf in paths]
        is_flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        self._flat_count = len(args) if is_flat else -1

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs).arguments
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in bound:
                bound[name] = dict(sorted(bound[name].items()))
        return dict(bound)

    def split(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Sequence[Any], tuple[Any, ...]]:
        """What stands where the examples had tensors, unchecked, and the other values."""
        if len(args) == self._flat_count and not kwargs:
            return args, ()
        bound = self._bind(args, kwargs)
        try:
            leaves = self._structure.flatten_up_to(bound)
        except ValueError as error:
            raise TypeError(f"the arguments are not arranged like the examples: {error}") from None
        tensors, values = [], []
        for name, is_tensor, leaf in zip(self._names, self._is_tensor, leaves, strict=True):
            if is_tensor:
                tensors.append(leaf)
            elif isinstance(leaf, _VALUES):
                values.append((leaf, repr(leaf)))  # The text tells 1 from 1.0, and 0.0 from -0.0.
            else:
                raise TypeError(
                    f"argument {name!r}: expected a plain value such as a number or None, "
                    f"but got {_describe(leaf)}"
                )
        return tensors, tuple(values)

    def check(self, tensors: Sequence[Any]) -> None:
        expected = compress(zip(self._names, self._expected, strict=True), self._is_tensor)
        for (name, wanted), tensor in zip(expected, tensors, strict=True):
            if _describe(tensor) != wanted:
                error = ValueError if isinstance(tensor, torch.Tensor) else TypeError
                raise error(f"argument {name!r}: expected {wanted}, but got {_describe(tensor)}")

    def join(
        self, tensors: Sequence[Any], values: Sequence[Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `split`."""
        sources = iter(value for value, _ in values), iter(tensors)
        leaves = [next(sources[is_tensor]) for is_tensor in self._is_tensor]
        bound = self._signature.bind_partial()
        bound.arguments.update(pytree.tree_unflatten(leaves, self._structure))
        return bound.args, bound.kwargs


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # A built-in function, such as `torch.add`, has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, torch.Tensor):
        return f"a value of type {type(leaf).__name__}"
    return f"a {leaf.dtype} tensor of shape {tuple(leaf.shape)} on {leaf.device}"
