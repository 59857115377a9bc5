"""One ATen graph as a callable, compiled for the alignments, flags and sizes that it meets."""

import math
import operator
import os
import threading
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from torch_mlc.jit.recompiles import note, traced_function
from torch_mlc.jit.shapes.traced_sizes import TracedSize
from torch_mlc.jit.specialization import (
    Builder,
    Following,
    Request,
    Specialization,
    SpecializationKey,
    Variant,
)
from torch_mlc.plan import FULL_ALIGNMENT
from torch_mlc.runtime.executable import Shortcut
from torch_mlc.targets.description import Target

# Autograd compiles backward graphs on its own threads, and the MLIR bindings keep global state.
_COMPILING = threading.RLock()
# The thread that holds it does not exist in a forked child.
os.register_at_fork(after_in_child=_COMPILING._at_fork_reinit)  # type: ignore[attr-defined]

_MAX_REMEMBERED = 4096

_address = torch.Tensor.data_ptr
_captured_by_user: dict[int, list[Any]] = {}


class Signature(NamedTuple):
    """What tells a graph's calls apart."""

    device: torch.device
    is_buffer: Sequence[bool]
    """For each argument, whether kernels take it to be aligned, if it is."""
    flag_readers: Sequence[Callable[[], bool]]
    sizes: Sequence[TracedSize]


class CompiledGraph:
    _boxed_call = True  # Tells AOTAutograd to pass one list, which we may empty.

    def __init__(self, signature: Signature, builder: Builder) -> None:
        self.function, self.signature, self.builder = traced_function(), signature, builder
        self._device, self._is_buffer, self._flag_readers, self._sizes = signature
        self.on_first_variant: Callable[[Variant], None] | None = None
        self._variants: list[Variant] = []
        self._specializations: dict[Any, Specialization] = {}
        self._recent: tuple[Shortcut, list[Any]] | None = None
        self._recent_if_apart: tuple[Shortcut, list[Any]] | None = None
        self.mutated: Sequence[int] = ()
        """The arguments that the traced program writes to, if `replay_if_apart` is to be used."""
        self.following: Following | None = None
        """Compiled beside this graph's first variant, if workers would otherwise be idle."""

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if recent := self._recent:
            count = len(arguments)
            arguments += recent[1]  # A second list would keep alive what the plan releases.
            if (results := recent[0](arguments)) is not None:
                arguments.clear()
                return results
            del arguments[count:]
        chosen = self.specialize(arguments)
        extras = chosen.extras
        if extras:
            self.keep_if_captured(extras)
        if chosen.has_host_scalars:
            extras = chosen.filled_extras(arguments)
        elif shortcut := chosen.shortcut:
            self._recent = self._for_calls_like(arguments, shortcut), extras
            if self.mutated and (shortcut := chosen.shortcut_if_apart(self.mutated)):
                self._recent_if_apart = self._for_calls_like(arguments, shortcut), extras
        values = arguments + extras
        arguments.clear()
        return chosen.executable(values)

    def replay_if_apart(self, arguments: Sequence[Any]) -> list[Any] | None:
        """The results, if a recorded call's addresses show that no mutated argument overlaps."""
        recent = self._recent_if_apart
        return recent[0]([*arguments, *recent[1]]) if recent else None

    def _for_calls_like(self, arguments: Sequence[Any], shortcut: Shortcut) -> Shortcut:
        """It checks addresses and strides by itself, but neither sizes nor flags."""
        # Holding `self` would make a cycle, which keeps GPU memory.
        readers = [size.read for size in self._sizes]
        sizes, flag_readers = [read(arguments) for read in readers], self._flag_readers
        flags = [*map(operator.call, flag_readers)]

        def guarded(values: Sequence[Any]) -> list[Any] | None:
            is_alike = [read(values) for read in readers] == sizes
            is_alike = is_alike and [*map(operator.call, flag_readers)] == flags
            return shortcut(values) if is_alike else None

        return guarded if sizes or flags else shortcut

    def keep_if_captured(self, constants: list[Any]) -> None:
        """A CUDA graph of the user's reads them at any later time, even once we are dropped."""
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured_by_user[id(constants)] = constants

    def specialize(self, arguments: Sequence[Any]) -> Specialization:
        """With no arguments, for those that the graph was traced with."""
        values = tuple([s.read(arguments) if arguments else s.example for s in self._sizes])
        misaligned: tuple[int, ...] = ()
        if math.gcd(*map(_address, compress(arguments, self._is_buffer))) % FULL_ALIGNMENT:
            buffers = compress(enumerate(arguments), self._is_buffer)
            misaligned = tuple(i for i, tensor in buffers if _address(tensor) % FULL_ALIGNMENT)
        now = SpecializationKey(misaligned, tuple(map(operator.call, self._flag_readers)))
        if (found := self._specializations.get((values, now))) is not None:
            return found
        if (found := self._existing(values, now)) is None:
            with _COMPILING:
                if (found := self._existing(values, now)) is None:
                    self._variants.append(self._compile(arguments, values, now))
                    found = self._existing(values, now)
        assert found is not None
        if len(self._specializations) >= _MAX_REMEMBERED:
            self._specializations = {}
        self._specializations[values, now] = found
        return found

    def first_variant(self, other: Target | None = None) -> Variant:
        """That of the first call, or its like for an `other` target."""
        if other is None:
            return self._variants[0]
        with _COMPILING:
            return self.builder.build([], Request(self._examples(), self._variants[0].key), other)

    def likely_compile(self) -> tuple[Builder, Request]:
        """For aligned arguments of the traced sizes."""
        key = SpecializationKey((), tuple(map(operator.call, self._flag_readers)))
        return self.builder, Request(self._examples(), key)

    def _examples(self) -> tuple[int, ...]:
        return tuple(size.example for size in self._sizes)

    def _existing(self, values: Sequence[int], now: SpecializationKey) -> Specialization | None:
        alike = (variant for variant in self._variants if variant.key == now)
        return next(filter(None, (variant.for_values(values) for variant in alike)), None)

    def _compile(
        self, arguments: Sequence[Any], values: Sequence[int], now: SpecializationKey
    ) -> Variant:
        alike = [variant for variant in self._variants if variant.key == now]
        if alike:
            note(self.function, str(alike[-1].assumptions.objection(values)))
        elif self._variants:
            note(self.function, now.change_from(self._variants[-1].key))
        growths = sum(variant.assumptions.is_outgrown(values) for variant in alike)
        following, self.following = self.following, None
        request = Request(tuple(values), now, growths)
        variant = self.builder.build(arguments, request, following=following)
        if self.on_first_variant and not self._variants:
            self.on_first_variant(variant)
        return variant
