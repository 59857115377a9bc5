"""What tracing recorded about each FX value, evaluated for the sizes of one call."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from torch_mlc.frontend.dtypes import NAMES, Number
from torch_mlc.frontend.tensor import Sizes, as_shape
from torch_mlc.plan import FULL_ALIGNMENT, TensorSpec
from torch_mlc.runtime.library import flatten

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

SizeReader = Callable[[Sequence[Any]], int]


@dataclass(frozen=True)
class Layout:
    """The dtype, sizes and strides that eager would give a tensor."""

    dtype: torch.dtype
    shape: Sizes
    strides: Sizes

    @classmethod
    def dense(cls, dtype: torch.dtype, shape: Sizes, order: Sequence[int] = ()) -> "Layout":
        """With its axes in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(order or range(len(shape))):
            strides[axis], step = step, step * max(shape[axis], 1)
        return cls(dtype, shape, tuple(strides))

    def is_like(self, other: "Layout") -> bool:
        """Whether each element lies at the same place in both. The shapes must be equal."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return all(size == 1 or ours == theirs for size, ours, theirs in axes)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride != step:
                return self.numel == 0
            step *= size
        return True

    @property
    def extent(self) -> int:
        """How many places of memory lie from the first element to the last."""
        axes = zip(self.shape, self.strides, strict=True)
        return self.numel and 1 + sum((size - 1) * stride for size, stride in axes)

    @property
    def is_nested(self) -> bool:
        """Whether each axis steps over all the finer ones, as in any slice of a dense tensor."""
        extent = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride < extent:
                return False
            extent += (size - 1) * stride
        return True

    def spec(self, alignment: int = FULL_ALIGNMENT) -> TensorSpec:
        return TensorSpec(
            NAMES[self.dtype], as_shape(self.shape), as_shape(self.strides), alignment
        )


class Metadata:
    """Evaluates traced values, given the device of the kernels and the symbolic sizes' values."""

    def __init__(self, device: torch.device, sizes: dict[Any, int]) -> None:
        self.device = device
        self._sizes = sizes

    def number(self, traced: Any) -> Number | None:
        """The value, unless it is known only at run time."""
        if not isinstance(traced, SYMBOLIC):
            return traced if isinstance(traced, bool | int | float) else None
        value = self._evaluate(traced.node.expr)
        return None if value is None else traced.node.pytype(value)

    def layout(self, traced: Any) -> Layout | None:
        """None for a value that kernels cannot read."""
        if isinstance(traced, Layout):
            return traced
        if not is_plain_tensor(traced) or traced.device != self.device:
            return None
        numbers: list[Any] = [self.number(n) for n in (*traced.shape, *traced.stride())]
        if None in numbers:
            return None
        return Layout(traced.dtype, tuple(numbers[: traced.ndim]), tuple(numbers[traced.ndim :]))

    def offset(self, view: torch.Tensor, base: torch.Tensor) -> int | None:
        """How many elements after the start of `base` its `view` starts."""
        distance = _expression(view.storage_offset()) - _expression(base.storage_offset())
        value = distance if isinstance(distance, int) else self._evaluate(distance)
        return None if value is None else int(value)

    def _evaluate(self, expression: Any) -> Any:
        import sympy

        known = {size: sympy.Integer(value) for size, value in self._sizes.items()}
        value = expression.xreplace(known)
        return None if value.free_symbols else value


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def is_plain_tensor(traced: Any) -> bool:
    """Whether the tensor's value is just what its strided memory holds."""
    return (
        type(traced) in (FakeTensor, torch.Tensor, torch.nn.Parameter)
        and traced.dtype in NAMES
        and traced.layout == torch.strided
        and not (traced.is_nested or traced.is_neg() or traced._is_zerotensor())
    )


def traced_value(node: fx.Node) -> Any:
    # The token that orders side effects is traced as a tensor, but is None at run time.
    is_token = node.op == "placeholder" and "Token" in type(node.meta.get("desc")).__name__
    return None if is_token else node.meta.get("val")


def _traced_tensors(graph: fx.Graph) -> Iterator[torch.Tensor]:
    for node in graph.nodes:
        yield from filter(is_plain_tensor, flatten(traced_value(node)))


def graph_device(graph: fx.Graph) -> torch.device:
    """Where the kernels run. Tensors anywhere else are left to library calls."""
    devices = (tensor.device for tensor in _traced_tensors(graph))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def size_readers(graph: fx.Graph) -> dict[Any, SizeReader]:
    """For each symbolic size that shapes a tensor, how to read it from the graph's arguments.

    Other symbols, such as a step count, stay run-time values, so that they cause no recompiling.
    """
    shaping = {
        symbol
        for tensor in _traced_tensors(graph)
        for size in (*tensor.shape, *tensor.stride())
        if isinstance(size, torch.SymInt) and not free_unbacked_symbols(size)
        for symbol in size.node.expr.free_symbols
    }
    readers: dict[Any, SizeReader] = {}
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        for size, read in _argument_sizes(position, traced_value(node)):
            symbols = size.node.expr.free_symbols if isinstance(size, torch.SymInt) else set()
            if symbols <= shaping and not symbols <= readers.keys():
                readers.setdefault(size.node.expr, read)
    return readers


def _argument_sizes(position: int, traced: Any) -> Iterator[tuple[Any, SizeReader]]:
    def from_tensor(method: Callable[..., Any], axis: int) -> SizeReader:
        return lambda arguments: method(arguments[position], axis)

    if isinstance(traced, torch.SymInt):
        yield traced, lambda arguments: arguments[position]
    elif is_plain_tensor(traced):
        for axis in range(traced.ndim):
            yield traced.size(axis), from_tensor(torch.Tensor.size, axis)
            yield traced.stride(axis), from_tensor(torch.Tensor.stride, axis)
