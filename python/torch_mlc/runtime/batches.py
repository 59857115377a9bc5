"""Divides a plan into library calls and batches of launches, whatever its sizes will be.

A batch is one native call, so its outputs are allocated before it and its inputs freed after it.
Kernels need only addresses, so a view is made only for a library call or for the caller.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from torch_mlc.indexing import Expr, as_expr, symbol
from torch_mlc.plan import Launch, LibraryCall, Plan
from torch_mlc.runtime.addresses import ARENA, Addresses
from torch_mlc.runtime.dispatch.commands import command

# The device may be idle while these are allocated, at a few microseconds each.
_MAX_ALLOCATIONS = 32


@dataclass(kw_only=True)
class _Stage:
    bytes_before: int
    """In use beyond what a run starts with. Symbolic sizes are taken to be their hints."""
    added_bytes: int = 0
    allocated: list[int] = field(default_factory=list)
    roots: dict[int, int] = field(default_factory=dict)
    """Each has a number, from 1 on."""
    dead: list[int] = field(default_factory=list)


@dataclass
class Batch(_Stage):
    kernels: list[str] = field(default_factory=list)
    words: list[int] = field(default_factory=list)
    """Of the commands, as positions in `Outline.values`."""


@dataclass
class Call(_Stage):
    step: LibraryCall


class Outline:
    def __init__(self, plan: Plan, addresses: Addresses) -> None:
        self._plan, self._addresses = plan, addresses
        self.values: dict[Expr | str, int] = {}
        """Each distinct word of a command. A kernel's name stands for its description."""
        self.stages: list[Batch | Call] = []
        steps = [step for step in plan.steps if isinstance(step, Launch | LibraryCall)]
        self.lifetimes: dict[int, range] = {}
        """For each root, the numbers of the steps from its first use to its last."""
        for number, step in enumerate(steps):
            for root in self._roots(self._slots(step)):
                first = self.lifetimes[root].start if root in self.lifetimes else number
                self.lifetimes[root] = range(first, number + 1)
        before, self.peak_bytes = self._bytes_in_use(steps)
        for step, in_use in zip(steps, before, strict=False):
            allocated = self._allocated(step)
            added = self._bytes(allocated)
            if isinstance(step, LibraryCall):
                self.stages.append(Call(step, bytes_before=in_use))
            elif not self._has_room(added):
                self.stages.append(Batch(bytes_before=in_use))
            stage = self.stages[-1]
            stage.allocated += allocated
            stage.added_bytes += added
            for root in self._roots(self._slots(step)):
                stage.roots.setdefault(root, len(stage.roots) + 1)
            if isinstance(stage, Batch) and isinstance(step, Launch):
                self._add(stage, step)
        last_uses = {root: stage for stage in self.stages for root in stage.roots}
        for root in sorted(last_uses.keys() - self._kept()):
            last_uses[root].dead.append(root)

    def _has_room(self, added: int) -> bool:
        """Whether the last batch can go on. Freeing late must not raise the plan's peak."""
        if not self.stages or not isinstance(batch := self.stages[-1], Batch):
            return False
        fits = batch.bytes_before + batch.added_bytes + added <= self.peak_bytes
        return fits and (not added or len(batch.allocated) < _MAX_ALLOCATIONS)

    def _add(self, batch: Batch, step: Launch) -> None:
        addresses = map(self._addresses.of.__getitem__, self._slots(step))
        arguments = [(batch.roots[root], offset) for root, offset in addresses]
        arguments += [(0, symbol(number)) for number in range(self._plan.size_count)]
        name: Expr | str = step.kernel.name
        for word in command(name, arguments):
            value = as_expr(word) if isinstance(word, int) else word
            batch.words.append(self.values.setdefault(value, len(self.values)))
        batch.kernels.append(step.kernel.name)

    def _bytes_in_use(self, steps: Sequence[Launch | LibraryCall]) -> tuple[list[int], int]:
        """Before each step and at the peak, were each tensor freed right after its last use."""
        owned = {*self._plan.released, *(slot for step in steps for slot in self._allocated(step))}
        added = [self._bytes(self._allocated(step)) for step in steps]
        changes = added.copy()
        for root in (owned & self.lifetimes.keys()) - self._kept():
            changes[self.lifetimes[root][-1]] -= self._bytes([root])
        before = [*accumulate(changes, initial=0)]
        return before, max(map(sum, zip(before, added, strict=False)), default=0)

    def _kept(self) -> set[int]:
        return {ARENA, *self._roots(self._plan.results), *self._plan.written}

    def _allocated(self, step: Launch | LibraryCall) -> list[int]:
        return [slot for slot, _ in step.outputs if self._addresses.of[slot].root == slot]

    def _bytes(self, slots: Iterable[int]) -> int:
        return sum(spec.bytes.hint for slot in slots if (spec := self._addresses.specs[slot]))

    def _roots(self, slots: Iterable[int]) -> list[int]:
        return [self._addresses.of[slot].root for slot in slots]

    @staticmethod
    def _slots(step: Launch | LibraryCall) -> list[int]:
        return [*step.operands, *(slot for slot, _ in step.outputs)]
