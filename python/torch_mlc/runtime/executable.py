"""A plan, loaded on a device."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch

from torch_mlc.errors import CompileError
from torch_mlc.plan import Plan, SizeSource, Step
from torch_mlc.runtime import launchers
from torch_mlc.runtime.loaded_plan import LoadedPlan
from torch_mlc.runtime.program import Program, Slots
from torch_mlc.runtime.tensors import TensorLayout
from torch_mlc.targets.description import find_target
from torch_mlc.torch_private.cuda import current_device

Sizes = tuple[int, ...]
_Run = Callable[[Sequence[Any]], list[Any]]
Shortcut = Callable[[Sequence[Any]], list[Any] | None]


class _Runner(NamedTuple):
    run: _Run
    shortcut: Shortcut | None
    shortcut_if_apart: Shortcut | None = None


class Executable:
    """Safe to call from several threads."""

    def __init__(
        self, plan: Plan, device: torch.device, load: launchers.Loader | None = None
    ) -> None:
        load = load or _loader(plan.target, device)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.plan, self.device = plan, device
        self._bind = partial(Program, LoadedPlan(plan, device, load))
        self._run_for = lru_cache(maxsize=64)(_runners(plan, device, self._bind))
        self._gpu = device.index if device.type == "cuda" else None
        self._given: Sizes | None = None if plan.size_count else ()

    def at(self, sizes: Sizes) -> "Executable":
        """The same code and graphs, for a caller who knows the symbolic sizes. Otherwise each is
        read from the argument that has it for a dimension."""
        sized = copy.copy(self)
        sized._given = sizes
        return sized

    def shortcut(self) -> Shortcut | None:
        """A function that takes any arguments of the right shapes, and gives None unless it can
        replay a graph for them or, if the plan has none, use them where they are."""
        return None if self._given is None else self._run_for(self._given).shortcut

    def shortcut_if_apart(self) -> Shortcut | None:
        """As `shortcut`, but it also gives None if a written argument may overlap another."""
        return None if self._given is None else self._run_for(self._given).shortcut_if_apart

    def program(self, sizes: Sizes = ()) -> Program:
        """A new one, which the caller may alter."""
        return self._bind(sizes)

    def check(self, arguments: Sequence[Any]) -> None:
        """Raises an error that names the first argument which the plan cannot take."""
        if len(arguments) != len(self.plan.arguments):
            raise TypeError(f"expected {len(self.plan.arguments)} arguments, got {len(arguments)}")
        tensors = [(i, spec, arguments[i]) for i, spec in enumerate(self.plan.arguments) if spec]
        for position, spec, tensor in tensors:
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"argument {position}: expected a tensor, got {type(tensor)}")
            for what, want, have in (
                ("dtype", spec.dtype, str(tensor.dtype).removeprefix("torch.")),
                ("device", self.device, tensor.device),
                ("rank", len(spec.shape), tensor.ndim),
            ):
                if want != have:
                    raise ValueError(f"argument {position}: expected {what} {want}, got {have}")
        sizes = self.sizes(arguments)
        for position, spec, tensor in tensors:
            shape, given = TensorLayout.of(spec, sizes).shape, tuple(tensor.shape)
            if shape != given:
                raise ValueError(f"argument {position}: expected shape {shape}, got {given}")
        for size, (symbol, position, axis, scale) in zip(sizes, self._sources, strict=True):
            if not symbol.low <= size <= symbol.high:
                bounds = f"from {symbol.low * scale} to {symbol.high * scale}"
                raise ValueError(
                    f"argument {position}: expected size {axis} {bounds}, got {size * scale}"
                )

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        run = self._run_for(self.sizes(arguments)).run
        if self._gpu is not None and current_device() != self._gpu:
            with torch.cuda.device(self._gpu):
                return run(arguments)
        return run(arguments)

    def observed(
        self, arguments: Sequence[Any], observe: Callable[[Step, Slots], None]
    ) -> list[Any]:
        """Runs step by step, and shows the slots to `observe` after each."""
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            return self._bind(self.sizes(arguments)).run_steps(arguments, observe)

    def sizes(self, arguments: Sequence[Any]) -> Sizes:
        if self._given is not None:
            return self._given
        return tuple([arguments[at].shape[axis] // scale for _, at, axis, scale in self._sources])

    @cached_property
    def _sources(self) -> list[SizeSource]:
        return [*map(self.plan.size_source, range(self.plan.size_count))]


def _runners(
    plan: Plan, device: torch.device, bind: Callable[[Sizes], Program]
) -> Callable[[Sizes], _Runner]:
    def on_host(sizes: Sizes) -> _Runner:
        program = bind(sizes)
        return _Runner(program.run, program.run_if_aligned if plan.target == "cpu" else None)

    if device.type != "cuda":
        return on_host
    # A CPU user need not load the CUDA bindings.
    from torch_mlc.runtime.cuda.replay import Replayer, ReplayRules

    rules = ReplayRules.of(plan)

    def on_gpu(sizes: Sizes) -> _Runner:
        replayer = Replayer(bind(sizes), rules)
        if not rules.pays:
            return _Runner(replayer.run, replayer.launch)
        return _Runner(replayer.run, replayer.replay, partial(replayer.replay, only_if_apart=True))

    return on_gpu


def _loader(name: str, device: torch.device) -> launchers.Loader:
    target = find_target(name)
    load: launchers.Loader
    if not target.is_gpu:
        load, kind = launchers.load_on_cpu, "cpu"
    elif target.simulated:
        from torch_mlc.runtime.simulated import load_on_simulator

        load, kind = load_on_simulator, "cpu"
    elif torch.cuda.is_available():
        load, kind = launchers.load_on_gpu, "cuda"
    else:
        raise CompileError(f"the target {name} needs an NVIDIA GPU and driver, and there is none")
    if device.type != kind:
        raise CompileError(f"the target {name} runs on {kind} tensors, but these are on {device}")
    return load
