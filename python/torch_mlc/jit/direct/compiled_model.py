"""What `torch_mlc.compile` returns: a model as one graph, behind Dynamo's guards."""

import copy
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torch_mlc.errors import CompileError, OverlapError
from torch_mlc.jit.autocast_state import AutocastState
from torch_mlc.jit.direct.arguments import Arguments
from torch_mlc.jit.direct.capture import Call, Capture, OtherArguments
from torch_mlc.jit.direct.saving import Saveable, save
from torch_mlc.jit.functionalized import Functionalized
from torch_mlc.jit.recompiles import name_of, note
from torch_mlc.jit.specialization import Specialization
from torch_mlc.options import Options
from torch_mlc.torch_private.dynamo import compile_lock

# For each set of the arguments that are no tensors. A call that fits none tries them all.
_MAX_CAPTURES = 64

_families = itertools.count()
_is_being_traced = torch.compiler.is_dynamo_compiling


class CompiledModel:
    """Called like the model, with tensors of the examples' dtypes, devices and fixed sizes.

    It is compiled for inference at once. A call that differs otherwise, such as in its strides, a
    Python number, its need for gradients or the state of the model, compiles a variant.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        dynamic_shapes: Any = None,
        whole: bool = True,
    ) -> None:
        """Unless `whole`, Dynamo refuses all at which `torch.compile` would break the graph."""
        self._model, self._options, self._is_whole = model, options, whole
        self._arguments = Arguments(model, args, kwargs, dynamic_shapes)
        self.function = name_of(model)
        self._captures: dict[Hashable, tuple[Capture, ...]] = {}
        """Latest first. They are replaced and never edited, so a call needs no lock."""
        self._families: dict[Hashable, int] = defaultdict(_families.__next__)
        self._autocast = AutocastState()
        program, arguments = self._program_for(args, kwargs)
        self.inference: Specialization = program.forward.specialize(
            arguments if program.keeps_arguments else []
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        if _is_being_traced():
            return model(*args, **kwargs)
        tensors, values = self._arguments.split(args, kwargs)
        scope = {"tensors": tensors, "model": model, "args": args, "kwargs": kwargs}
        for capture in self._captures.get(values, ()):
            if capture.accepts(scope):
                try:
                    return capture.run(tensors, model, args, kwargs)
                except OtherArguments:
                    continue
        call = Call(tensors, model, args, kwargs)
        return self._capture_for(call, values).run(*call)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompiledModel":
        """It has a copy of the model, and shares the code that is compiled so far."""
        memo[id(self)] = other = copy.copy(self)
        other._model, other._captures = copy.deepcopy(self._model, memo), dict(self._captures)
        return other

    def ir(self, level: str) -> str:
        """The inference graph of the examples, at a level such as "linalg", "tiled" or "ptx"."""
        return self.inference.ir(level)

    def _program_for(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], trains: bool = False
    ) -> tuple[Functionalized, list[Any]]:
        """What such a call runs, and on which arguments."""
        tensors, values = self._arguments.split(args, kwargs)
        call = Call(tensors, self._model, tuple(args), dict(kwargs))
        with torch.set_grad_enabled(trains):
            capture = self._capture_for(call, values)
            return capture.program, capture.graph_arguments(call)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the inference graph of the examples, with the model as it is now, to one file
        that `torch_mlc.load` can run."""
        save(self._saveable(), Path(path))

    def _saveable(self) -> Saveable:
        args, kwargs = self._arguments.stand_ins()
        tensors, values = self._arguments.split(args, kwargs)
        call = Call(tensors, self._model, args, kwargs)
        with self._as_when_compiled():
            if (capture := self._capture_for(call, values)).program.is_cached:
                capture = self._capture(call, next(_families), may_be_cached=False)
            found = Saveable.of(capture, call, self._arguments)
            if found.returned_state:  # The graph can return only what it takes.
                call = call._replace(tensors=[*tensors, *found.returned_state])
                capture = self._capture(call, next(_families), may_be_cached=False)
                found = Saveable.of(capture, call, self._arguments)
        return found

    @contextmanager
    def _as_when_compiled(self) -> Iterator[None]:
        with torch.no_grad(), self._autocast.restored():
            yield

    def _capture_for(self, call: Call, values: Hashable) -> Capture:
        self._arguments.check(call.tensors)
        with compile_lock:
            known = self._captures.get(values, ())
            if found := next((capture for capture in known if capture.serves(call)), None):
                return found
            if known:
                note(self.function, known[0].objection(call, self._arguments.input_names))
            elif self._captures:
                note(self.function, "an argument that is no tensor changed")
            # Within a family, Dynamo makes symbolic whatever has changed. Arguments stay fixed.
            family = self._families[values, tuple(map(_layout, call.tensors))]
            capture = self._capture(call, family)
            self._captures[values] = (capture, *known)[:_MAX_CAPTURES]
            return capture

    def _capture(self, call: Call, family: int, may_be_cached: bool = True) -> Capture:
        numbers = self._arguments.changing_numbers(call.args, call.kwargs)
        try:
            capture = Capture(
                call,
                self._options,
                self._arguments.dims,
                numbers,
                family,
                may_be_cached,
                self._is_whole,
            )
        except OverlapError as error:
            advice = "pass a copy, or use torch.compile(model, backend='mlc')"
            raise CompileError(f"{error}; {advice}") from None
        capture.program.forward.function = self.function
        return capture


def _layout(tensor: torch.Tensor) -> Hashable:
    return tensor.shape, tensor.layout == torch.strided and tensor.stride()
