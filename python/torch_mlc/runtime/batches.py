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


@dataclass
class Batch:
    kernels: list[str] = field(default_factory=list)
    allocated: list[int] = field(default_factory=list)
    roots: dict[int, int] = field(default_factory=dict)
    """The number that the commands have for each."""
    words: list[int] = field(default_factory=list)
    """Of the commands, as positions in `Outline.values`."""
    dead: list[int] = field(default_factory=list)


@dataclass
class Call:
    step: LibraryCall
    views: list[int]
    """The operands whose tensors are made for it."""
    dead: list[int] = field(default_factory=list)


class Outline:
    def __init__(self, plan: Plan, addresses: Addresses) -> None:
        self._plan, self._addresses = plan, addresses
        self.values: dict[Expr | str, int] = {}
        """Each distinct word of a command. A kernel's name stands for its description."""
        self.stages: list[Batch | Call] = []
        self._made = {slot for slot, address in addresses.of.items() if address.root == slot}
        steps = [step for step in plan.steps if isinstance(step, Launch | LibraryCall)]
        last_uses: dict[int, Batch | Call] = {}
        before, peak = self._bytes_in_use(steps)
        in_use = 0
        for step, at_start in zip(steps, before, strict=False):
            if isinstance(step, LibraryCall):
                self.stages.append(Call(step, self._views(step.operands)))
                self._made.update(dict(step.outputs))
            else:
                batch = self.stages[-1] if self.stages else None
                added = self._bytes(self._allocated(step))
                # Freeing late must not raise the plan's peak.
                is_full = added and in_use + added > peak
                if (
                    not isinstance(batch, Batch)
                    or is_full
                    or len(batch.allocated) >= _MAX_ALLOCATIONS
                ):
                    self.stages.append(batch := Batch())
                    in_use = at_start
                in_use += added
                self._add(batch, step)
            touched = {*self._slots(step), *self._roots(self._slots(step))}
            last_uses.update(dict.fromkeys(touched & self._made, self.stages[-1]))
        self.result_views = self._views(plan.results)
        for slot in last_uses.keys() - {*plan.results, *self._kept()}:
            last_uses[slot].dead.append(slot)

    def _add(self, batch: Batch, step: Launch) -> None:
        arguments = [
            (batch.roots.setdefault(root, len(batch.roots) + 1), offset)
            for root, offset in map(self._addresses.of.__getitem__, self._slots(step))
        ]
        arguments += [(0, symbol(number)) for number in range(self._plan.size_count)]
        name: Expr | str = step.kernel.name
        for word in command(name, arguments):
            value = as_expr(word) if isinstance(word, int) else word
            batch.words.append(self.values.setdefault(value, len(self.values)))
        batch.kernels.append(step.kernel.name)
        batch.allocated += self._allocated(step)

    def _views(self, slots: Iterable[int]) -> list[int]:
        missing = [slot for slot in dict.fromkeys(slots) if slot not in self._made]
        self._made.update(missing)
        return missing

    def _bytes_in_use(self, steps: Sequence[Launch | LibraryCall]) -> tuple[list[int], int]:
        """Before each step and at the peak, were each tensor freed right after its last use.
        They count from the start of a run, and take symbolic sizes to be their hints."""
        owned = {*self._plan.released, *(slot for step in steps for slot in self._allocated(step))}
        last_uses = {
            root: number
            for number, step in enumerate(steps)
            for root in self._roots(self._slots(step))
        }
        added = [self._bytes(self._allocated(step)) for step in steps]
        changes = added.copy()
        for root in (owned & last_uses.keys()) - self._kept():
            changes[last_uses[root]] -= self._bytes([root])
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
