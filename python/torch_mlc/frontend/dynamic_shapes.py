"""The `dynamic_shapes` option: which of the examples' sizes may change, and within what."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

import torch
from torch._dynamo.source import LocalSource
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils import _pytree as pytree

from torch_mlc.errors import CompileError

Dims = dict[int, Any]
"""For each axis that may change, its `torch.export.Dim`."""


def dims_of_leaves(
    given: Any, examples: Mapping[str, Any], positional: Sequence[str], variadic: Collection[str]
) -> list[Dims]:
    """For each leaf of the examples, which are by the names of their parameters. An integer that
    may change counts as axis zero. `positional` has the name that each entry of a tuple is for."""
    if isinstance(given, tuple | list):
        if len(given) != len(positional):
            counts = f"{len(given)} entries, for {len(positional)} arguments"
            raise CompileError(f"dynamic_shapes has {counts}")
        pairs = [*zip(positional, given, strict=True)]
        given = {name: [spec for own, spec in pairs if own == name] for name in examples}
        given = {
            name: _gathered(specs, examples[name]) if name in variadic else specs[0]
            for name, specs in given.items()
        }
    if not isinstance(given, Mapping | None | torch.export.ShapesCollection):
        raise CompileError(f"dynamic_shapes must be a dict or a tuple, not {type(given).__name__}")
    if isinstance(given, torch.export.ShapesCollection):
        leaves = pytree.tree_leaves(examples)
        return [_dims("a tensor", given[x], x) if torch.is_tensor(x) else {} for x in leaves]
    return list(_walk("", given, examples))


def _gathered(specs: list[Any], example: Any) -> Any:
    """`*args` and `**kwargs` have an entry for each of theirs."""
    return dict(zip(example, specs, strict=True)) if isinstance(example, dict) else specs


def _walk(name: str, spec: Any, example: Any) -> Iterator[Dims]:
    if spec is None:
        yield from ({} for _ in pytree.tree_leaves(example))
    elif pytree.tree_is_leaf(example):
        yield _dims(repr(name), spec, example)
    elif isinstance(example, Mapping) and isinstance(spec, Mapping):
        if unknown := [key for key in spec if key not in example]:
            known = ", ".join(map(repr, example))
            raise CompileError(f"dynamic_shapes names {unknown[0]!r}, which is none of {known}")
        for key, item in example.items():
            yield from _walk(f"{name}[{key!r}]" if name else key, spec.get(key), item)
    else:
        items, _ = pytree.tree_flatten(example, is_leaf=lambda item: item is not example)
        if not isinstance(spec, Sequence) or len(spec) != len(items):
            raise CompileError(f"dynamic_shapes of {name!r} must be arranged like that argument")
        for number, pair in enumerate(zip(spec, items, strict=True)):
            yield from _walk(f"{name}[{number}]", *pair)


def _dims(name: str, spec: Any, example: Any) -> Dims:
    if type(example) is int:
        spec, rank = {0: spec}, 1
    elif torch.is_tensor(example):
        spec, rank = dict(enumerate(spec)) if isinstance(spec, Sequence) else spec, example.ndim
    else:
        kind = type(example).__name__
        raise CompileError(f"dynamic_shapes of {name}: tensors and ints can change, but no {kind}")
    if not isinstance(spec, Mapping) or not all(axis in range(-rank, rank) for axis in spec):
        raise CompileError(f"dynamic_shapes of {name} must give a Dim for some of its {rank} axes")
    dims = {axis % rank: dim for axis, dim in spec.items() if not isinstance(dim, int | None)}
    if not all(isinstance(dim, Dim | type(Dim.AUTO)) for dim in dims.values()):
        raise CompileError(f"dynamic_shapes of {name} must hold only torch.export.Dim and None")
    return {axis: dim for axis, dim in dims.items() if dim != Dim.STATIC}


class SizeCheck:
    """Whether the sizes of one call are what their `Dim`s say."""

    def __init__(self) -> None:
        self._roots: dict[str, int] = {}

    def objection(self, dim: Any, size: int) -> str | None:
        low, high = limits_of(dim)
        if size < (low or 0) or (high is not None and size > high):
            return f"is {size}, and not from {low or 0} to {high or 'any size'}"
        if not isinstance(dim, Dim):
            return None
        root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda n: n)
        shift, scale = derive(0), derive(1) - derive(0)
        known = self._roots.setdefault(root.__name__, (size - shift) // scale)
        if derive(known) == size:
            return None
        return f"is {size}, and not {dim.__name__} for {root.__name__} = {known}"


def limits_of(dim: Any) -> tuple[int | None, int | None]:
    low, high = (n if isinstance(n, int) else None for n in (dim.min, dim.max))
    return low, high


def for_export(dims: Dims, tensor: torch.Tensor) -> Dims | None:
    """Whatever tracing assumes of a size is a guard, and so no error. It takes 0 and 1 as fixed."""
    highs = {axis: limits_of(dim)[1] for axis, dim in dims.items() if tensor.shape[axis] > 1}
    return {axis: Dim.AUTO(max=high) for axis, high in highs.items()} or None


class ShapeGuards:
    """What tracing assumed of the sizes and strides of some of its arguments, which are given as
    `fakes` by their positions among the `examples`."""

    def __init__(self, mode: Any, fakes: Mapping[int, Any], examples: Sequence[Any]) -> None:
        self._known, self._fakes = mode.shape_env, fakes
        self._offsets = {n: examples[n].storage_offset() for n in fakes}
        self._tests: list[tuple[str, CodeType]] = []

    def expressions(self) -> list[Any]:
        """As sympy's."""
        return [guard.expr for guard in self._known.guards]

    def objection(self, tensors: Sequence[torch.Tensor]) -> str | None:
        """A test that fails, in which `L['3']` is the argument at position 3."""
        if not self._fakes:
            return None
        if not self._tests:
            fakes, names = [*self._fakes.values()], [LocalSource(str(n)) for n in self._fakes]
            tests = self._known.produce_guards(fakes, names, ignore_static=False)
            self._tests = [(test, compile(test, "<guard>", "eval")) for test in tests]
        # A compiled graph takes a tensor wherever it starts.
        stand_ins = {
            str(n): SimpleNamespace(
                size=tensors[n].size, stride=tensors[n].stride, storage_offset=lambda at=offset: at
            )
            for n, offset in self._offsets.items()
        }
        scope = {**SYMPY_INTERP, "L": stand_ins}
        return next((text for text, code in self._tests if not eval(code, scope)), None)
