"""What a plan's runs share, whatever their sizes. Only here is work done for each of its steps."""

from collections.abc import Sequence
from functools import cached_property

import torch

from torch_mlc.plan import FULL_ALIGNMENT, Constant, Kernel, Launch, LibraryCall, Plan, TensorSpec
from torch_mlc.runtime.addresses import ARENA, Addresses
from torch_mlc.runtime.batches import Outline
from torch_mlc.runtime.launchers import Launcher, Loader
from torch_mlc.runtime.tensors import TensorLayout


def cheapest(kernel: Kernel, sizes: Sequence[int]) -> int:
    """The position, among a kernel and its alternatives, of the one that costs least."""
    costs = [each.cost.evaluate(sizes) for each in (kernel, *kernel.alternatives)]
    return costs.index(min(costs))


class LoadedPlan:
    def __init__(self, plan: Plan, device: torch.device, load: Loader) -> None:
        self.plan, self.device, self.addresses = plan, device, Addresses(plan)
        self.places = {place.slot: place for place in plan.places}
        kernels = {step.kernel.name: step.kernel for step in plan.steps if isinstance(step, Launch)}
        self._choices = {
            name: (kernel, [load(each, device) for each in (kernel, *kernel.alternatives)])
            for name, kernel in kernels.items()
        }
        specs = {slot: spec for slot, spec in self.addresses.specs.items() if spec}
        self._specs: dict[TensorSpec, int] = {}
        self._spec_numbers = {
            slot: self._specs.setdefault(spec, len(self._specs)) for slot, spec in specs.items()
        }
        in_arena = (spec for slot, spec in specs.items() if self.addresses.of[slot].root == ARENA)
        self.arena_dtypes = {getattr(torch, spec.dtype) for spec in in_arena}
        self.constants = [step for step in plan.steps if isinstance(step, Constant)]
        # A library call takes a tensor as it comes, so only the others need conforming.
        direct = {s for step in plan.steps if type(step) is not LibraryCall for s in step.operands}
        self.conformed = [s for s, spec in enumerate(plan.arguments) if spec and s in direct]
        self.fully_aligned = [
            s for s, spec in enumerate(plan.arguments) if spec and spec.alignment >= FULL_ALIGNMENT
        ]

    @cached_property
    def outline(self) -> Outline:
        return Outline(self.plan, self.addresses)

    def launchers(self, sizes: Sequence[int]) -> dict[str, Launcher]:
        return {
            name: loaded[cheapest(kernel, sizes)](sizes)
            for name, (kernel, loaded) in self._choices.items()
        }

    def layouts(self, sizes: Sequence[int]) -> dict[int, TensorLayout]:
        distinct = [TensorLayout.of(spec, sizes) for spec in self._specs]
        found = map(distinct.__getitem__, self._spec_numbers.values())
        return dict(zip(self._spec_numbers, found, strict=True))
