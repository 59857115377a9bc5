"""The ops of `random_ops.py`, which defines their values. An element follows from its seed and its
position alone, so any kernel may compute it, under any schedule and as often as it likes."""

import math
from collections.abc import Callable, Sequence

import torch

from torch_mlc.frontend.decompositions.registry import decomposes
from torch_mlc.frontend.fx.metadata import Layout
from torch_mlc.frontend.tensors.tensor import Tensor, iota, scalar_op
from torch_mlc.frontend.tensors.values import Value
from torch_mlc.indexing import Expr

_Position = Callable[[Expr], Expr]
"""From the number of an element to that of the draw which it takes."""

_SEED = Layout(torch.int64, (), ())
_SINE_TERMS = {torch.float32: 6, torch.float64: 11}


class _Stream:
    """Gives flat tensors, with one draw for each element of the result."""

    def __init__(self, out: Layout, seeds: Tensor, index: int, order: Sequence[int]) -> None:
        self._out, self._order = out, order
        # Unlike a view, an alias keeps the index out of the kernel, so that layers can share it.
        memory = Value.of_stored(None, None, seeds.builtin, _SEED.dtype.itemsize)
        self._seed = Tensor((), _SEED.dtype, memory.alias(_SEED, index))

    def numbers(self, position: _Position) -> Tensor:
        count = self._out.numel
        # No element reaches further than the second of an f64 pair.
        return iota([2 * count + 4], 0, torch.int64).along(0, count, position)

    def words(self, position: _Position = lambda i: i) -> Tensor:
        return scalar_op("mlc.philox", self._seed, self.numbers(position))

    def integers(self, position: _Position = lambda i: i) -> Tensor:
        upper = self.words(lambda i: 2 * position(i))
        return _shifted(upper, 1) * 2**32 | self.words(lambda i: 2 * position(i) + 1)

    def fractions(self, position: _Position = lambda i: i) -> Tensor:
        if self._out.dtype == torch.float64:
            return _shifted(self.integers(position), 10).to(torch.float64) * 2.0**-53
        return _shifted(self.words(position), 8).to(torch.int32).to(torch.float32) * 2.0**-24

    def arranged(self, flat: Tensor) -> Tensor:
        in_memory = flat.reshape([self._out.shape[axis] for axis in self._order])
        return in_memory.permute([self._order.index(axis) for axis in range(in_memory.rank)])


def _shifted(bits: Tensor, distance: int) -> Tensor:
    return scalar_op("arith.shrui", bits, distance)


def _draws(name: str) -> Callable[[Callable[..., Tensor]], None]:
    """Registers `rule(stream, *parameters)`."""

    def register(rule: Callable[..., Tensor]) -> None:
        @decomposes(f"mlc.{name}")
        def draw(
            out: Layout, seeds: Tensor, index: int, size: object, order: list[int], *rest: object
        ) -> Tensor:
            stream = _Stream(out, seeds, index, order)
            return stream.arranged(rule(stream, *rest))

    return register


_draws("bernoulli")(lambda stream, probability: stream.words() < round(probability * 2**32))
_draws("integers")(lambda stream: stream.integers())
_draws("uniform")(lambda stream, dtype: stream.fractions())


@_draws("odd_words")
def odd_words(stream: _Stream, which: int) -> Tensor:
    return (stream.words(lambda i: 2 * i + which) | 1).to(torch.int32)


@_draws("normal")
def normal(stream: _Stream, dtype: torch.dtype) -> Tensor:
    length = stream.fractions(lambda i: i // 2 * 2)
    turn = stream.fractions(lambda i: i // 2 * 2 + 1)
    # The second of a pair takes the sine, which is the cosine of a quarter turn less.
    lag = stream.numbers(lambda i: i % 2).to(torch.int32).to(dtype) * 0.25
    return (-2 * (1 - length).log()).sqrt() * _cosine(turn - lag)


def _cosine(turns: Tensor) -> Tensor:
    """Up to one turn either way folds exactly into a quarter, where the sine's series is short.
    The library's cosine spends most of its instructions on reducing any angle."""
    angle = (abs(abs(turns) - 0.5) - 0.25) * (2 * math.pi)
    square, series = angle * angle, angle.like(0)
    for term in reversed(range(_SINE_TERMS[turns.dtype])):
        series = scalar_op("math.fma", square, series, (-1) ** term / math.factorial(2 * term + 1))
    return angle * series
