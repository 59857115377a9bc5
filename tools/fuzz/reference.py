"""What a program should give, and whether that question has an answer.

In `(x * y + z > 0)`, or in `1 / (a.exp() - b)`, a change in the last bit can change the result
entirely, so two correct compilers may disagree. Rather than loosen the rule for every program, we
imitate several correct compilers by disturbing each op as far as its `Freedom` allows. A program
is used only if they all pass the rule. The compiler under test has no say in this.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from torch_mlc.measure.accuracy import difference, duplicate, size_hint

from .program import Freedom, Program, Statement, storage_of

_IMITATIONS = 10
_CANCELLING = (Freedom.CANCELLATION, Freedom.WEIGHTS)
_MAX_EAGER_ERROR = 0.1
_MAX_ELEMENTS, _MAX_ARGUMENT, _MAX_UNCHECKED = 1 << 19, 1 << 23, 1 << 24


class Unusable(Exception):
    """Eager rejects the program, or leaves its result open."""


def run_eagerly(statement: Statement, known: dict[str, Tensor]) -> Tensor:
    if statement.is_in_place:
        target, *others = (known[name] for name in statement.operands)
        if overlaps_itself(target) or any(storage_of(t) == storage_of(target) for t in others):
            raise Unusable("the result depends on the order in which elements are written")
    operands = {name: known[name] for name in statement.operands}
    try:
        # Two long axes that broadcast against each other would exhaust the memory.
        if math.prod(tensor.numel() for tensor in operands.values()) > _MAX_UNCHECKED:
            _check_size(statement.evaluate({name: t.to("meta") for name, t in operands.items()}))
        return _check_size(
            statement.evaluate(operands), _MAX_ELEMENTS if operands else _MAX_ARGUMENT
        )
    except Exception as error:
        raise Unusable(str(error)) from error


def _check_size(result: Tensor, most: int = _MAX_ELEMENTS) -> Tensor:
    if result.numel() > most:
        raise Unusable("a tensor is too large")
    return result


def overlaps_itself(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


@dataclass(frozen=True)
class _Imitation:
    """A compiler that is off by a unit or so in the last place, wherever it may be."""

    generator: torch.Generator
    bias: float
    """From -1, where every error is toward zero, to 1."""
    rounds_halves: float
    """The chance that a half-precision intermediate is rounded, and not kept in f32."""

    def chance(self, like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=self.generator)

    def disturbed(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        unit = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
        error = (2 * self.chance(value) - 1 + self.bias).double()
        return value * (1 + unit * (error + error.sign()) / 1.5)

    def rounded(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        """With the error that it gets from a weight that is rounded to `dtype`."""
        weight = self.chance(value).double().exp2()
        return value * (weight.to(dtype) / weight)

    def result(self, value: Tensor, dtype: torch.dtype, freedom: Freedom) -> Tensor:
        if freedom in (Freedom.ROUNDING, *_CANCELLING):
            value = self.disturbed(value, dtype)
        if freedom in (Freedom.ZERO_SIGN, *_CANCELLING):
            value = torch.where((value == 0) & (self.chance(value) < 0.5), -value, value)
        if float(torch.rand((), generator=self.generator)) >= self.rounds_halves:
            dtype = torch.promote_types(dtype, torch.float32)
        return value.to(dtype)


class Reference:
    """Raises `Unusable` unless every correct compiler would match it. `later` has the references
    of a dynamic program's other calls."""

    def __init__(self, program: Program, device: str = "cpu") -> None:
        self._program = program
        self.later = [Reference(program.resized(each), device) for each in program.resizings]
        # The CPU goes first: it raises on a bad index, after which a GPU would be lost.
        self._cpu_arguments, self._eager = _run_program(program, "cpu")
        _refuse_writes_through_unfold(program, self._eager)
        on_cpu = self._cpu_arguments, self._eager
        self._arguments, eager = on_cpu if device == "cpu" else _run_program(program, device)
        self._expected, self._scale = self._effects(eager), size_hint(self._arguments)
        self._exact = {name: value.to(device) for name, value in self._run_wide(None).items()}
        if any(map(_is_far_off, self._expected.values(), self._exact.values())):
            raise Unusable("eager's own error is so large that any result would pass")
        is_exact = all(statement.freedom == Freedom.NONE for statement in program.body)
        for number in range(1 if is_exact else _IMITATIONS):
            generator = torch.Generator().manual_seed(number)
            imitation = _Imitation(generator, (0, 1, -1, 0)[number % 4], (0, 0.5, 1)[number % 3])
            effects = {
                name: value.to(device, self._eager[name].dtype)
                for name, value in self._run_wide(imitation).items()
            }
            if difference(effects, self._expected, self._exact, scale=self._scale, strides=False):
                raise Unusable("rounding errors decide the result")

    def fresh_arguments(self) -> dict[str, Tensor]:
        return duplicate(self._arguments)

    def judge(
        self, arguments: dict[str, Tensor], results: list[Tensor], *, only_values: bool = False
    ) -> str | None:
        """How a call's results, and the arguments after it, differ from eager's."""
        ours = self._effects(arguments | dict(zip(self._program.outputs, results, strict=True)))
        compare = partial(difference, ours, self._expected, self._exact, scale=self._scale)
        if (problem := compare(strides=False)) or only_values:
            return problem
        if (found := _sharing(ours)) != (wanted := _sharing(self._expected)):
            return f"{found} share memory, but in eager {wanted} do"
        return compare()  # Strides come last, since a difference in them can be excused.

    def _effects(self, known: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: known[name] for name in (*self._arguments, *self._program.outputs)}

    def _run_wide(self, imitation: _Imitation | None) -> dict[str, Tensor]:
        """Runs the program in float64, with the strides and the aliasing that it has in eager.

        This is done on the CPU, as some CUDA kernels for float64 have constants in float32.
        """
        known = duplicate(self._cpu_arguments, widen=True)
        for statement in self._program.body:
            model = self._eager[statement.name]
            is_view = any(
                storage_of(self._eager[n]) == storage_of(model) for n in statement.operands
            )
            if is_view and not statement.is_in_place:
                known[statement.name] = run_eagerly(in_float64(statement), known)
                continue
            value = self._compute(statement, known, imitation)
            if imitation and model.is_floating_point():
                value = imitation.result(value.double(), model.dtype, statement.freedom)
            if statement.is_in_place:
                place = known[statement.operands[0]]
            else:
                dtype = torch.float64 if model.is_floating_point() else model.dtype
                place = model.new_empty_strided(model.shape, model.stride(), dtype=dtype)
            known[statement.name] = place.copy_(value)
        return self._effects(known)

    def _compute(
        self, statement: Statement, known: dict[str, Tensor], imitation: _Imitation | None
    ) -> Tensor:
        dtypes = {name: self._eager[name].dtype for name in statement.operands}
        operands = {name: known[name].clone() for name in dtypes}
        floats = [name for name, dtype in dtypes.items() if dtype.is_floating_point]
        if statement.freedom in (Freedom.NONE, Freedom.ZERO_SIGN):
            # `x == 0.1` and `x.to(float16)` round by their very meaning, so use the real dtypes.
            narrow = {name: operands[name].to(dtypes[name]) for name in floats}
            if all(operands[n].allclose(narrow[n].double(), 0, 0, equal_nan=True) for n in floats):
                operands |= narrow
            return run_eagerly(statement, operands)
        if imitation and statement.freedom in _CANCELLING:
            operands |= {name: imitation.disturbed(operands[name], dtypes[name]) for name in floats}
        if imitation and statement.freedom == Freedom.WEIGHTS:
            weighted = statement.operands[2]
            operands[weighted] = imitation.rounded(operands[weighted], dtypes[weighted])
        with default_dtype(torch.float64):
            return run_eagerly(in_float64(statement), operands)


def _run_program(program: Program, device: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The arguments as they were before, and every value afterwards."""
    try:
        arguments = program.arguments(device)
    except (RuntimeError, IndexError, ValueError) as error:
        if device != "cpu":  # They are valid, so retrying with other programs would never end.
            raise
        raise Unusable(str(error)) from error
    known = duplicate(arguments)
    for statement in program.body:
        known[statement.name] = run_eagerly(statement, known)
    return arguments, known


def _is_far_off(eager: Tensor, exact: Tensor) -> bool:
    if not eager.is_floating_point():
        return False
    error = (eager - exact).abs() / (exact.abs() + size_hint(exact) + torch.finfo(eager.dtype).tiny)
    return bool((error.nan_to_num(0, 0) > _MAX_EAGER_ERROR).any())


def _refuse_writes_through_unfold(program: Program, known: dict[str, Tensor]) -> None:
    """PyTorch's tracing gets these wrong, so the compiler raises an error on purpose."""
    unfolded: set[str] = set()
    for statement in program.body:
        source = statement.operands[0]
        if statement.is_in_place and source in unfolded:
            raise Unusable("it writes to a view made by `unfold`")
        is_view = storage_of(known[statement.name]) == storage_of(known[source])
        if is_view and (source in unfolded or ".unfold(" in statement.expression):
            unfolded.add(statement.name)


def in_float64(statement: Statement) -> Statement:
    return Statement(statement.name, re.sub(r"b?float\d+", "float64", statement.expression))


def _sharing(tensors: dict[str, Tensor]) -> list[list[str]]:
    groups: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.numel():
            groups.setdefault(storage_of(tensor), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
