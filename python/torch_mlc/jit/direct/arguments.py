"""Matching the arguments of a call to the examples that a model was compiled for."""

import enum
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import nn

from torch_mlc.errors import CompileError
from torch_mlc.frontend.fx.metadata import Layout, is_plain_tensor
from torch_mlc.jit.direct.dynamic_shapes import SizeCheck, dims_of_leaves
from torch_mlc.torch_private.tensors import pytree

_VALUES = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, enum.Enum)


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
        self._is_tensor = [isinstance(leaf, torch.Tensor) for leaf, _ in leaves]
        self._leaf_dims, self._is_dynamic = dims, any(dims)
        self.input_names = [*compress(self._names, self._is_tensor)]
        self.dims = [*compress(dims, self._is_tensor)]
        """For each of the tensors that `split` gives."""
        self.has_changing_numbers = sum(map(bool, dims)) > sum(map(bool, self.dims))
        self._expected = [*compress((_describe(*pair) for pair in leaves), self._is_tensor)]
        is_flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        self._flat_count = len(args) if is_flat else -1
        given, self._spelling = pytree.tree_flatten((tuple(args), dict(kwargs)))
        tensors = compress((leaf for leaf, _ in leaves), self._is_tensor)
        likes = {id(t): _Like.of(n, t) for n, t in zip(self.input_names, tensors, strict=True)}
        self.repeats_a_tensor = len(likes) < len(self.input_names)
        named = zip(self._names, leaves, strict=True)
        self.objects = [name for name, (leaf, _) in named if _is_object(leaf)]
        """The names of the arguments, such as a cache, that hold state of their own."""
        self._examples = [] if self.objects else [likes.get(id(item), item) for item in given]

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(self._signature.bind(*args, **kwargs).arguments)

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
        """What stands where the examples had tensors, and the other values, less the ints that may
        change. Unless sizes may change, the tensors are not checked."""
        if len(args) == self._flat_count and not kwargs:
            if self._is_dynamic:
                self._check_sizes(args)
            return args, ()
        try:
            leaves = self._structure.flatten_up_to(self._bind(args, kwargs))
        except ValueError as error:
            raise TypeError(f"the arguments are not arranged like the examples: {error}") from None
        tensors, values = [], list[Any]()
        kinds = zip(self._names, self._is_tensor, self._leaf_dims, leaves, strict=True)
        for name, is_tensor, dims, leaf in kinds:
            if is_tensor:
                tensors.append(leaf)
            elif dims:
                if type(leaf) is not int or leaf < 0:
                    wanted = "an int from zero up"
                    raise TypeError(f"argument {name!r}: expected {wanted}, but got {leaf!r}")
            elif isinstance(leaf, _VALUES):
                values.append((leaf, repr(leaf)))  # The text tells 1 from 1.0, and 0.0 from -0.0.
            elif _is_object(leaf):  # Dynamo's guards look inside it, as they do inside the model.
                values.append((type(leaf), ""))
            else:
                raise TypeError(
                    f"argument {name!r}: expected a plain value such as a number or None, "
                    f"but got {_describe(leaf)}"
                )
        if self._is_dynamic:
            self._check_sizes(leaves)
        return tuple(tensors), tuple(values)

    def check(self, tensors: Sequence[Any]) -> None:
        """Their dtypes, devices and fixed sizes, which a capture's guards check from then on."""
        kinds = zip(self.input_names, self._expected, self.dims, tensors, strict=True)
        for name, wanted, dims, tensor in kinds:
            if _describe(tensor, dims) != wanted:
                error = ValueError if isinstance(tensor, torch.Tensor) else TypeError
                raise error(f"argument {name!r}: expected {wanted}, but got {_describe(tensor)}")

    def _check_sizes(self, leaves: Sequence[Any]) -> None:
        """No guard knows how `Dim`s are related."""
        self.check([*compress(leaves, self._is_tensor)])
        sizes = SizeCheck()
        for name, dims, leaf in zip(self._names, self._leaf_dims, leaves, strict=True):
            for axis, dim in dims.items():
                is_number = isinstance(leaf, int)
                if found := sizes.objection(dim, leaf if is_number else leaf.shape[axis]):
                    what = "its value" if is_number else f"size {axis}"
                    raise ValueError(f"argument {name!r}: {what} {found}")

    def changing_numbers(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """Dynamo's names for the ints in `dynamic_shapes`."""
        paths, structure = pytree.tree_flatten_with_path((args, kwargs))
        names = [f"L[{('args', 'kwargs')[p[0].idx]!r}]{pytree.keystr(p[1:])}" for p, _ in paths]  # type: ignore[attr-defined]
        named = self._structure.flatten_up_to(self._bind(*pytree.tree_unflatten(names, structure)))
        kinds = zip(named, self._is_tensor, self._leaf_dims, strict=True)
        return [name for name, is_tensor, dims in kinds if dims and not is_tensor]

    def stand_ins(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A call like the examples, whose tensors are empty."""
        if self.objects:
            advice = "make it an attribute of the model"
            raise CompileError(
                f"{self.objects[0]!r} is an object, which a file cannot take: {advice}"
            )
        leaves = [item.empty() if isinstance(item, _Like) else item for item in self._examples]
        return pytree.tree_unflatten(leaves, self._spelling)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Any) -> Any:
        """The arguments by their parameters, with other `tensors`."""
        given = iter(tensors)
        return pytree.tree_map_only(torch.Tensor, lambda _: next(given), self._bind(args, kwargs))


@dataclass(frozen=True)
class _Like:
    """What is kept of an example, whose memory is not."""

    name: str
    layout: Layout | None
    device: torch.device

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> "_Like":
        if not is_plain_tensor(tensor):
            return _Like(name, None, tensor.device)
        layout = Layout(tensor.dtype, tuple(tensor.shape), tensor.stride())
        # A plan for elements that share memory could not take any others.
        dense = Layout.dense(layout.dtype, layout.shape)
        return _Like(name, layout if layout.is_nested else dense, tensor.device)

    def empty(self) -> torch.Tensor:
        if (like := self.layout) is None:
            raise CompileError(f"kernels cannot read {self.name!r}, so the model cannot be saved")
        return torch.empty_strided(like.shape, like.strides, dtype=like.dtype, device=self.device)


def _is_object(leaf: Any) -> bool:
    return not isinstance(leaf, (torch.Tensor, *_VALUES)) and pytree.tree_is_leaf(leaf)


def _signature(model: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # A built-in function, such as `torch.add`, has none.
        return inspect.signature(lambda *args, **kwargs: None)


def _describe(leaf: Any, changing: Collection[int] = ()) -> str:
    if not isinstance(leaf, torch.Tensor):
        return f"a value of type {type(leaf).__name__}"
    sizes = tuple("?" if axis in changing else size for axis, size in enumerate(leaf.shape))
    shape = str(sizes).replace("'", "")
    return f"a {leaf.dtype} tensor of shape {shape} on {leaf.device}"
