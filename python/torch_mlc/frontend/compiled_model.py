"""What `torch_mlc.compile` returns: a model as one graph, called without Dynamo in between."""

import os
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards

from torch_mlc.errors import CompileError
from torch_mlc.frontend.aliasing import SharedStorage
from torch_mlc.frontend.arguments import Arguments
from torch_mlc.frontend.dynamic_shapes import Dims
from torch_mlc.frontend.export import Exported, export
from torch_mlc.frontend.functionalize import Functionalized
from torch_mlc.frontend.recompiles import name_of, note
from torch_mlc.frontend.saving import Saveable, save
from torch_mlc.frontend.specialization import Specialization
from torch_mlc.frontend.weights import Weights
from torch_mlc.options import Options

# How many kinds of call are recognised by the fast check. Others take the slow one.
_RECENT_CALLS = 8
_KEY_PARTS = (
    "an argument that is no tensor",
    "the training mode of a module",
    "autocast",
    "the use of deterministic algorithms",
    "which arguments are the same tensor",
    "the strides, dtype or device of a tensor",
    "which tensors need gradients",
)


@dataclass(frozen=True)
class _Trace:
    """The model, traced for one kind of call."""

    exported: Exported
    storage: SharedStorage | None

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        storage = self.storage
        if self.exported.guards.objection(tensors):
            return False
        return storage is None or storage.is_as_traced([*self.exported.constants, *tensors])

    def run(self, tensors: list[torch.Tensor]) -> Any:
        program, arguments = self.exported.program, self.exported.constants + tensors
        if self.exported.constants:
            program.forward.keep_if_captured(self.exported.constants)
        outputs = program.forward(arguments) if program.is_bare else program.run(*arguments)
        return self.exported.rebuild(outputs)


@dataclass(frozen=True)
class _Shortcut:
    """Recognises a kind of call in C++, where a tensor is checked in tens of nanoseconds."""

    state: Hashable
    repeats: list[tuple[int, int]]
    guards: Any
    trace: _Trace

    def match(self, tensors: list[Any]) -> list[torch.Tensor] | None:
        """The distinct tensors, if the call is of this kind."""
        if self.repeats:
            tensors = tensors.copy()
            for position, first in self.repeats:
                if tensors.pop(position) is not tensors[first]:
                    return None
        return tensors if self.guards.check(*tensors) and self.trace.accepts(tensors) else None


class CompiledModel:
    """Called like the model, with tensors of the examples' dtypes, devices and fixed sizes.

    It is compiled for inference at once. A call that differs otherwise, such as in its strides, a
    Python number or its need for gradients, compiles a variant.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        dynamic_shapes: Any = None,
    ) -> None:
        self._model, self._options = model, options
        self._arguments = Arguments(model, args, kwargs, dynamic_shapes)
        self._is_dynamic = any(self._arguments.dims)
        self.function = name_of(model)
        self._last_traced: tuple[Any, ...] | None = None
        self._start_afresh()
        inputs, values = self._arguments.split(args, kwargs)
        with torch.no_grad():
            trace, tensors = self._select(inputs, values)
        program = trace.exported.program
        arguments = trace.exported.constants + tensors if program.keeps_arguments else []
        self.inference: Specialization = program.forward.specialize(arguments)
        self._example = trace, values, self._description(), len(tensors)

    def _start_afresh(self) -> None:
        self._shortcuts: list[_Shortcut] = []
        self._traces: dict[Hashable, list[_Trace]] = {}
        self._weights = Weights(self._model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._weights.is_stale():
            self._start_afresh()
        inputs, values = self._arguments.split(args, kwargs)
        tensors = [*inputs, *self._weights.read()]
        state = self._state(values)
        if self._is_dynamic:
            self._arguments.check(inputs)
        for shortcut in self._shortcuts:
            if shortcut.state == state and (distinct := shortcut.match(tensors)) is not None:
                return shortcut.trace.run(distinct)
        trace, distinct = self._select(inputs, values)
        return trace.run(distinct)

    def ir(self, level: str) -> str:
        """The inference graph of the examples, at a level such as "linalg", "tiled" or "ptx"."""
        return self.inference.ir(level)

    def _program_for(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Functionalized, list[Any]]:
        """What such a call runs for inference, and on which arguments."""
        with torch.no_grad():
            trace, tensors = self._select(*self._arguments.split(args, kwargs))
        return trace.exported.program, trace.exported.constants + tensors

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the inference graph of the examples, with the weights as they are now, to one
        file that `torch_mlc.load` can run."""
        save(self._saveable(), Path(path))

    def _saveable(self) -> Saveable:
        trace, values, description, count = self._example
        weights = [*{id(weight): weight for weight in self._weights.read()}.values()]
        if self._weights.is_stale() or self._description() != description:
            raise CompileError("the model has changed in more than its weights: compile it again")
        if count != len(self._arguments.input_names) + len(weights):
            raise CompileError("a model that was given one tensor twice cannot be saved")
        if self._arguments.has_changing_numbers:
            raise CompileError("a model with an int in dynamic_shapes cannot be saved")
        return Saveable(trace.exported, self._arguments, values, weights, self._weights.names())

    def _description(self) -> Hashable:
        """Of all that a trace assumes of the model."""
        weights, firsts = self._weights.read(), dict[int, int]()
        ties = tuple(firsts.setdefault(id(weight), n) for n, weight in enumerate(weights))
        return self._weights, self._weights.modes(), ties, tuple(map(_kind, weights))

    def _state(self, values: Hashable) -> tuple[Any, ...]:
        autocast = torch._C._is_any_autocast_enabled() and tuple(
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
        )
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        return torch.is_grad_enabled(), values, self._weights.modes(), autocast, is_deterministic

    def _select(
        self, inputs: Sequence[Any], values: tuple[Any, ...]
    ) -> tuple[_Trace, list[torch.Tensor]]:
        self._arguments.check(inputs)
        tensors = [*inputs, *self._weights.read()]
        firsts: dict[int, int] = {}
        origins = [firsts.setdefault(id(t), position) for position, t in enumerate(tensors)]
        distinct = [tensors[position] for position in firsts.values()]
        state = self._state(values)
        dims: dict[int, Dims] = {}
        for origin, own in zip(origins, self._arguments.dims, strict=False):
            if own:
                dims.setdefault(list(firsts.values()).index(origin), {}).update(own)
        # A trace's guards check the sizes and strides that may change.
        kinds = tuple(_kind(t, is_sized=n not in dims) for n, t in enumerate(distinct))
        # With nothing to differentiate, grad mode changes nothing, and one trace serves both.
        wants_gradients = torch.is_grad_enabled() and (
            any(t.requires_grad for t in distinct) or self._captures_parameters()
        )
        needs = tuple(t.requires_grad for t in distinct) if wants_gradients else None
        key = *state[1:], tuple(origins), kinds, needs
        traces = self._traces.setdefault(key, [])
        trace = next((trace for trace in traces if trace.accepts(distinct)), None)
        if trace is None:
            if self._last_traced is not None:
                names = [*self._arguments.input_names, *["a weight"] * len(tensors)]
                names = [names[position] for position in firsts.values()]
                note(self.function, _cause(self._last_traced, key, traces, distinct, names))
            trace = self._trace(distinct, origins, len(inputs), values, dims)
            self._last_traced, trace.exported.program.forward.function = key, self.function
            traces.append(trace)

        if all(type(t) in (torch.Tensor, torch.nn.Parameter) and _is_strided(t) for t in distinct):
            sizes: Any
            strides: Any
            sizes, strides = (
                [[None] * t.ndim if n in dims else [*read(t)] for n, t in enumerate(distinct)]
                for read in (torch.Tensor.size, torch.Tensor.stride)
            )
            guards = TensorGuards(*distinct, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
            repeats = [(i, first) for i, first in enumerate(origins) if i != first][::-1]
            shortcut = _Shortcut(state, repeats, guards, trace)
            self._shortcuts = [shortcut, *self._shortcuts][:_RECENT_CALLS]
        return trace, distinct

    def _captures_parameters(self) -> bool:
        """Whether the model reached tensors by itself, any of which may need a gradient."""
        return any(trace.exported.constants for traces in self._traces.values() for trace in traces)

    def _trace(
        self,
        distinct: list[torch.Tensor],
        origins: list[int],
        count: int,
        values: Sequence[Any],
        dims: Mapping[int, Dims],
    ) -> _Trace:
        def function(*traced: torch.Tensor) -> Any:
            by_origin = dict(zip(dict.fromkeys(origins), traced, strict=True))
            tensors = [by_origin[origin] for origin in origins]
            args, kwargs = self._arguments.join(tensors[:count], values)
            with self._weights.replaced(tensors[count:]):
                return self._model(*args, **kwargs)

        exported = export(function, distinct, self._options, dims)
        arguments, mutated = exported.constants + distinct, exported.program.mutated
        return _Trace(exported, SharedStorage(arguments, mutated) if mutated else None)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided


def _cause(
    old: Sequence[Any], new: Sequence[Any], traces: list[_Trace], tensors: Any, names: list[str]
) -> str:
    """`traces` are those of the `new` key."""
    if traces:
        test = traces[-1].exported.guards.objection(tensors)
        if test is None:
            return "a mutated argument overlaps the others differently"
        test = re.sub(r"L\['(\d+)'\]", lambda found: names[int(found[1])], test)
        return f"tracing had assumed that {test}"
    parts = zip(_KEY_PARTS, old, new, strict=True)
    what = next((what for what, was, now in parts if was != now), "the model's modules or weights")
    return f"{what} changed"


def _kind(tensor: torch.Tensor, is_sized: bool = True) -> Hashable:
    strides = tensor.stride() if _is_strided(tensor) else tensor.layout
    flags = tensor.is_conj(), tensor.is_neg()
    return (
        tensor.dtype,
        tensor.device,
        is_sized and (tensor.shape, strides),
        flags,
        _subclass(tensor),
    )


def _subclass(tensor: Any) -> Any:
    """A wrapper, such as a DTensor, has no memory of its own, and is traced by its parts."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    names, context = tensor.__tensor_flatten__()
    parts = [getattr(tensor, name) for name in names]
    kinds = tuple(_kind(part) if isinstance(part, torch.Tensor) else part for part in parts)
    return type(tensor), kinds, context if isinstance(context, Hashable) else repr(context)
