"""A graph's plan for one kind of call, and the variants that it is chosen from."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

from torch_mlc.driver.build import text_at
from torch_mlc.driver.jobs import Schedules
from torch_mlc.frontend.importer.host_scalars import HostScalar, KnownScalar, for_sizes
from torch_mlc.jit.shapes.assumptions import Assumptions
from torch_mlc.jit.shapes.size_classes import SizeClasses
from torch_mlc.jit.verify.verification import run_verified
from torch_mlc.plan import FULL_ALIGNMENT, Plan
from torch_mlc.runtime.devices import can_run
from torch_mlc.runtime.executable import Executable, Shortcut
from torch_mlc.targets.description import Target


@dataclass(frozen=True)
class Specialization:
    """`source` is the graph's `torch` level, as bytecode. `sizes` are the plan's symbolic ones."""

    source: bytes
    extras: list[Any]
    plan: Plan
    target: Target
    device: torch.device
    schedules: Schedules
    verified_against: fx.GraphModule | None
    sizes: tuple[int, ...] = ()
    loaded: list[Executable] = field(default_factory=list, compare=False)
    """Empty until the first run. Those of other sizes share it."""

    def ir(self, level: str) -> str:
        return text_at(self.source, self.target, level, self.schedules)

    @cached_property
    def executable(self) -> Callable[[list[Any]], list[Any]]:
        if self.target.is_gpu and not self.target.simulated and self.device.type != "cuda":
            advice = "move them to the GPU"
            if not torch.cuda.is_available():
                advice = "torch finds no CUDA driver or no GPU on this machine"
            raise RuntimeError(
                f"code compiled for {self.target.name} cannot run on CPU tensors: {advice}"
            )
        if self.device.type == "cuda" and not can_run(self.target, self.device):
            card = torch.cuda.get_device_name(self.device)
            raise RuntimeError(f"code compiled for {self.target.name} cannot run on this {card}")
        if not self.loaded:
            self.loaded.append(Executable(self.plan, self.device))
        executable = self.loaded[0].at(self.sizes)
        if self.verified_against is None:
            return executable
        return partial(run_verified, self.verified_against, executable)

    @cached_property
    def has_host_scalars(self) -> bool:
        return any(isinstance(extra, HostScalar | KnownScalar) for extra in self.extras)

    def filled_extras(self, arguments: Sequence[Any]) -> list[Any]:
        scalars = HostScalar | KnownScalar
        return [x.fill(arguments) if isinstance(x, scalars) else x for x in self.extras]

    @property
    def shortcut(self) -> Shortcut | None:
        return self.executable.shortcut() if isinstance(self.executable, Executable) else None

    def shortcut_if_apart(self, mutated: Collection[int]) -> Shortcut | None:
        """A mutation that was optimised away is not among the plan's writes."""
        if isinstance(self.executable, Executable) and {*mutated} <= {*self.plan.written}:
            return self.executable.shortcut_if_apart()
        return None


class SpecializationKey(NamedTuple):
    """The positions of a call's misaligned arguments, and the flags that allow TF32."""

    misaligned: tuple[int, ...]
    flags: tuple[bool, ...]

    def change_from(self, earlier: "SpecializationKey") -> str:
        if self.flags != earlier.flags:
            return "the flags that allow TF32 have changed"
        changed = min({*self.misaligned} ^ {*earlier.misaligned})
        state = "no longer" if changed in self.misaligned else "now"
        return f"argument {changed} of its graph is {state} aligned to {FULL_ALIGNMENT} bytes"


@dataclass(frozen=True)
class Variant:
    """All that one compile gives."""

    key: SpecializationKey
    assumptions: Assumptions
    classes: SizeClasses
    specializations: list[Specialization]

    def for_values(self, values: Sequence[int]) -> Specialization | None:
        """`values` are those of the graph's traced sizes."""
        if (sizes := self.assumptions.sizes_for(values)) is None:
            return None
        chosen = self.specializations[self.classes.nearest(sizes)]
        symbols = dict(zip(self.assumptions.sizes, values, strict=True))
        return replace(chosen, extras=[for_sizes(x, symbols) for x in chosen.extras], sizes=sizes)


class Request(NamedTuple):
    """`values` are those of the traced sizes, which have outgrown `growths` other variants."""

    values: tuple[int, ...]
    key: SpecializationKey
    growths: int = 0


Following = Callable[[], tuple["Builder", Request]]
"""Gives the compile that is likely to come next."""


class Builder(Protocol):
    def build(
        self,
        arguments: Sequence[Any],
        request: Request,
        other: Target | None = None,
        following: Following | None = None,
    ) -> Variant: ...
