"""What tracing recorded about each FX value, in terms of our sizes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torch_mlc.frontend.fx.dtypes import NAMES, Number
from torch_mlc.frontend.fx.size_formulas import computed
from torch_mlc.frontend.fx.sizes import Sizes, as_shape, example_of, is_fixed, same
from torch_mlc.plan import FULL_ALIGNMENT, TensorSpec
from torch_mlc.runtime.library import flatten
from torch_mlc.torch_private.tensors import is_zero_tensor
from torch_mlc.torch_private.tracing import FakeTensor

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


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
        return all(size == 1 or same([ours], [theirs]) for size, ours, theirs in axes)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        step = 1
        for stride, size in self._finest_first():
            if not same([size], [1]) and not same([stride], [step]):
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
        for stride, size in self._finest_first():
            if size > 1 and stride < extent:
                return False
            extent += (size - 1) * stride
        return True

    @property
    def order(self) -> list[int]:
        """Its axes, outermost first."""
        return sorted(range(len(self.shape)), key=lambda axis: -example_of(self.strides[axis]))

    def _finest_first(self) -> list[tuple[int, int]]:
        axes = zip(self.strides, self.shape, strict=True)
        return sorted(axes, key=lambda axis: [*map(example_of, axis)])

    def spec(self, alignment: int = FULL_ALIGNMENT) -> TensorSpec:
        return TensorSpec(
            NAMES[self.dtype], as_shape(self.shape), as_shape(self.strides), alignment
        )


class Metadata:
    """Evaluates traced values, given the device of the kernels and what stands for each symbol."""

    def __init__(self, device: torch.device, sizes: Mapping[Any, int]) -> None:
        self.device, self.sizes = device, sizes
        self._known: dict[Any, Any] = {}

    def number(self, traced: Any) -> Number | None:
        """The value, unless it is known only at run time."""
        if not isinstance(traced, SYMBOLIC):
            return traced if isinstance(traced, bool | int | float) else None
        value = self.evaluate(traced.node.expr)
        return value if value is None or not is_fixed(value) else traced.node.pytype(value)

    def layout(self, traced: Any) -> Layout | None:
        """None for a value that kernels cannot read."""
        if isinstance(traced, Layout):
            return traced
        if not is_plain_tensor(traced) or traced.device != self.device:
            return None
        numbers: list[Any] = [self.number(n) for n in (*traced.shape, *traced.stride())]
        if any(number is None for number in numbers):
            return None
        return Layout(traced.dtype, tuple(numbers[: traced.ndim]), tuple(numbers[traced.ndim :]))

    def offset(self, view: torch.Tensor, base: torch.Tensor) -> int | None:
        """How many elements after the start of `base` its `view` starts."""
        distance = _expression(view.storage_offset()) - _expression(base.storage_offset())
        return distance if isinstance(distance, int) else self.evaluate(distance)

    def evaluate(self, expression: Any) -> Any:
        if expression not in self._known:
            self._known[expression] = computed(expression, self.sizes)
        return self._known[expression]


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def is_wrapper(value: Any) -> bool:
    """Whether it is of a subclass that holds other tensors, as a DTensor is."""
    return hasattr(value, "__tensor_flatten__")


def is_plain_tensor(traced: Any) -> bool:
    """Whether the tensor's value is just what its strided memory holds."""
    return (
        type(traced) in (FakeTensor, torch.Tensor, torch.nn.Parameter)
        and traced.dtype in NAMES
        and traced.layout == torch.strided
        and not (traced.is_nested or traced.is_neg() or is_zero_tensor(traced))
    )


def may_be_aligned(traced: Any) -> bool:
    """A lone element gains nothing by it, and is often a view that moves, as a timestep is."""
    return is_plain_tensor(traced) and not all(type(n) is int and n == 1 for n in traced.shape)


def traced_value(node: fx.Node) -> Any:
    # The token that orders side effects is traced as a tensor, but is None at run time.
    is_token = node.op == "placeholder" and "Token" in type(node.meta.get("desc")).__name__
    return None if is_token else node.meta.get("val")


def traced_tensors(graph: fx.Graph) -> Iterator[torch.Tensor]:
    for node in graph.nodes:
        yield from filter(is_plain_tensor, flatten(traced_value(node)))


def graph_device(graph: fx.Graph) -> torch.device:
    """Where the kernels run. Tensors anywhere else are left to library calls."""
    devices = (tensor.device for tensor in traced_tensors(graph))
    return next((device for device in devices if device.type == "cuda"), torch.device("cpu"))


def hinted_elements(node: fx.Node) -> int:
    value = node.meta.get("val")
    sizes = value.shape if isinstance(value, torch.Tensor) else ()
    return math.prod(map(hint_of, sizes))


def hint_of(size: int | torch.SymInt) -> int:
    """A likely value, which adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 1024
