"""Matching the arguments of a call to the examples that a model was compiled for."""

import enum
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

from torch_mlc.frontend.dynamic_shapes import SizeCheck, dims_of_leaves

_VALUES = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, enum.Enum)
# Tracing takes a size of 0 or 1 to be fixed.
_SIZE_OF_ZERO = 2


class Arguments:
    """Splits a call into its tensors, and the other values, on which the graph is specialised."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        dynamic_shapes: Any = None,
    ) -> None:
        self._signature = _signature(model)
        examples = self._bind(args, kwargs)
        paths, self._structure = pytree.tree_flatten_with_path(examples)
        self.parameters = self._signature.parameters.values()
        variadic = [p.name for p in self.parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        dims = dims_of_leaves(dynamic_shapes, examples, self._owners(args, kwargs), variadic)
        leaves = [(leaf, own) for (_, leaf), own in zip(paths, dims, strict=True)]
        self._names = [str(path[0].key) + pytree.keystr(path[1:]) for path, _ in paths]  # type: ignore[attr-defined]
        self._is_number = [type(leaf) is int and bool(own) for leaf, own in leaves]
        self._is_tensor = [isinstance(leaf, torch.Tensor) or bool(own) for leaf, own in leaves]
        self._expected = [_describe(leaf, own) for leaf, own in leaves]
        self._dims, self.has_changing_numbers = dims, any(self._is_number)
        self.input_names = [*compress(self._names, self._is_tensor)]
        self.dims = [
            {0: Dim.AUTO} if is_number else own
            for is_number, own in compress(zip(self._is_number, dims, strict=True), self._is_tensor)
        ]
        """For each of the tensors that `split` gives."""
        is_flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        self._flat_count = len(args) if is_flat else -1

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        bound = self._signature.bind(*args, **kwargs).arguments
        for name, parameter in self._signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD and name in bound:
                bound[name] = dict(sorted(bound[name].items()))
        return dict(bound)

    def _owners(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """The parameter that takes each argument."""
        parameters = self._signature.parameters
        names = [*self._signature.bind_partial(*args).arguments]
        rest = next((n for n, p in parameters.items() if p.kind is p.VAR_KEYWORD), "")
        by_position = [names[min(number, len(names) - 1)] for number in range(len(args))]
        return by_position + [name if name in parameters else rest for name in kwargs]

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
        kinds = zip(self._names, self._is_tensor, self._is_number, leaves, strict=True)
        for name, is_tensor, is_number, leaf in kinds:
            if is_number:
                tensors.append(_as_size(name, leaf))
            elif is_tensor:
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
        leaves = zip(self._names, self._expected, self._dims, self._is_number, strict=True)
        sizes = SizeCheck()
        for leaf, tensor in zip(compress(leaves, self._is_tensor), tensors, strict=True):
            name, wanted, dims, is_number = leaf
            if not is_number and _describe(tensor, dims) != wanted:
                error = ValueError if isinstance(tensor, torch.Tensor) else TypeError
                raise error(f"argument {name!r}: expected {wanted}, but got {_describe(tensor)}")
            for axis, dim in dims.items():
                if found := sizes.objection(dim, tensor.shape[axis] - is_number * _SIZE_OF_ZERO):
                    what = "its value" if is_number else f"size {axis}"
                    raise ValueError(f"argument {name!r}: {what} {found}")

    def join(
        self, tensors: Sequence[Any], values: Sequence[Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The inverse of `split`."""
        bound = self._signature.bind_partial()
        bound.arguments.update(self.by_name(tensors, values))
        return bound.args, bound.kwargs

    def by_name(self, tensors: Sequence[Any], values: Sequence[Any]) -> dict[str, Any]:
        sources = iter(value for value, _ in values), iter(tensors)
        leaves = [next(sources[is_tensor]) for is_tensor in self._is_tensor]
        for position in compress(range(len(leaves)), self._is_number):
            leaves[position] = leaves[position].shape[0] - _SIZE_OF_ZERO
        return pytree.tree_unflatten(leaves, self._structure)


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # A built-in function, such as `torch.add`, has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _as_size(name: str, number: Any) -> torch.Tensor:
    """An integer that may change travels as a size of an empty tensor."""
    if type(number) is not int or number < 0:
        raise TypeError(f"argument {name!r}: expected an int from zero up, but got {number!r}")
    return torch.empty(number + _SIZE_OF_ZERO, 0, device="cpu")


def _describe(leaf: Any, changing: Collection[int] = ()) -> str:
    if not isinstance(leaf, torch.Tensor):
        return f"a value of type {type(leaf).__name__}"
    sizes = tuple("?" if axis in changing else size for axis, size in enumerate(leaf.shape))
    shape = str(sizes).replace("'", "")
    return f"a {leaf.dtype} tensor of shape {shape} on {leaf.device}"
