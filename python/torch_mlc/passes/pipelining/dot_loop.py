"""A loop's dots in the order in which they start, and the tiles that they read."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_mlir import ir

from torch_mlc.ir.operands import named
from torch_mlc.ir.rewriting import body, operations, terminator
from torch_mlc.passes.pipelining.checks import held_dots, is_deferred, sources_of
from torch_mlc.passes.pipelining.epilogue import plain_loads

Operand = tuple[ir.Value, ...]
"""Tiles that follow each other in one ring."""


class Lifetime(NamedTuple):
    """The first and the last dot of a step that read an operand. A resident one is loaded once
    for all the steps."""

    first: ir.Operation
    last: ir.Operation
    is_resident: bool


class DotLoop:
    """`staged` dots read both operands from shared memory. The others have their left one in
    registers: `later` ones start in their own step, and `deferred` ones in the next.

    `op` is the loop, or None where upstream has removed one of a single trip."""

    def __init__(
        self, dots: Sequence[ir.Operation], ops: list[ir.Operation], is_asynchronous: bool
    ) -> None:
        self.holder = dots[0].parent
        self.op = self.holder if self.holder.name == "scf.for" else None
        self.held = held_dots(dots)
        self.staged = [dot for dot in dots if dot not in self.held]
        can_defer = is_asynchronous and self.op is not None
        self.deferred = [dot for dot in self.held if can_defer and is_deferred(dot)]
        self.later = [dot for dot in self.held if dot not in self.deferred]
        # Nothing in the loop waits for these sums, so they stay in flight from step to step.
        self.in_flight = self.staged if is_asynchronous and not self.held else []
        self.lifetimes = self._lifetimes()
        inside = operations(body(self.op)) if self.op else ops[: ops.index(dots[-1]) + 1]
        fed = sources_of([tile for operand in self.lifetimes for tile in operand], self.holder)
        self.own_loads = [load for load in plain_loads(inside) if load not in fed]
        if self.op is None:
            after = {value for op in ops[len(inside) :] for value in op.operands}
            self.results = [v for op in inside if op not in fed for v in op.results if v in after]
            self.carried: list[ir.Value] = []
        else:
            self.results = list(terminator(body(self.op)).operands)
            self.carried = list(body(self.op).arguments)[1:]

    def _lifetimes(self) -> dict[Operand, Lifetime]:
        readers: dict[Operand, list[ir.Operation]] = {}
        for dot in self.staged:
            readers.setdefault(left_of(dot), []).append(dot)
        resident = set(readers) if self.held else set()
        for dot in (*self.staged, *self.later, *self.deferred):
            readers.setdefault(right_of(dot), []).append(dot)
        return {each: Lifetime(by[0], by[-1], each in resident) for each, by in readers.items()}

    def carrier_of(self, dot: ir.Operation) -> ir.Value:
        """What the sum of a dot is called after its step."""
        return self.carried[self.results.index(dot.result)] if self.op else dot.result

    def needs_held_dot(self, value: ir.Value) -> bool:
        return not sources_of([value], self.holder).isdisjoint(self.held)


def left_of(dot: ir.Operation) -> Operand:
    return (named(dot).lhs,)


def right_of(dot: ir.Operation) -> Operand:
    return tuple(named(dot).rhs)
