"""Where each tensor of a plan lies: at an offset in the memory of a root, which owns it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from torch_mlc.indexing import ZERO, Expr, as_expr, round_up, symbol
from torch_mlc.plan import ARENA_ALIGNMENT, FULL_ALIGNMENT, ITEMSIZES, Alias, Plan, TensorSpec

ARENA = -1
"""The root of the intermediates. Any other root is a slot."""


class Address(NamedTuple):
    root: int
    offset: Expr
    """In bytes. Its symbols are the plan's sizes, and then the start of each region."""


class Addresses:
    def __init__(self, plan: Plan) -> None:
        self._fixed_bytes = plan.arena_bytes
        self.specs: dict[int, TensorSpec | None] = dict([*enumerate(plan.arguments), *plan.packs])
        self.of = {slot: Address(slot, ZERO) for slot in self.specs}
        places = {place.slot: place for place in plan.places}
        self._regions: defaultdict[int, set[Expr]] = defaultdict(set)
        for step in plan.steps:
            for slot, spec in step.outputs:
                self.specs[slot], self.of[slot] = spec, Address(slot, ZERO)
                if spec and isinstance(step, Alias):
                    root, offset = self.of[step.operands[0]]
                    self.of[slot] = Address(root, offset + step.offset * ITEMSIZES[spec.dtype])
                elif not spec or not (place := places.get(slot)):
                    continue
                elif place.over is not None:
                    root, offset = self.of[place.over]
                    self.of[slot] = Address(root, offset + (place.offset or 0))
                elif place.offset is not None:
                    self.of[slot] = Address(ARENA, as_expr(place.offset))
                elif place.region is not None:
                    self._regions[place.region].add(spec.bytes)
                    number = [*self._regions].index(place.region)
                    self.of[slot] = Address(ARENA, symbol(plan.size_count + number))

    def fills_root(self, slot: int) -> bool:
        """Whether the tensor reaches from the start of its root's memory to the end."""
        root, offset = self.of[slot]
        whole, own = self.specs.get(root), self.specs[slot]
        return bool(whole and own and whole.bytes == own.bytes and offset == 0)

    def lay_out(self, sizes: Sequence[int]) -> tuple[list[int], int]:
        """The values of the offsets' symbols, and the arena's bytes. The regions follow the tensors
        of fixed sizes, and each is as large as its largest tensor."""
        values, end = [*sizes], self._fixed_bytes
        for lengths in self._regions.values():
            values.append(round_up(end, ARENA_ALIGNMENT))
            end = values[-1] + max(0, *(length.evaluate(sizes) for length in lengths))
        return values, round_up(end, FULL_ALIGNMENT)
